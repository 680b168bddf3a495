//! What verbring's commands share, so that they read and fail alike. It is not a stable API.

#![doc(hidden)]

pub mod units;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;
use verbring::{Error, ErrorKind, Result};

/// Signals that come this close are one request to stop: `timeout` signals a process and then its group, and a
/// terminal's hang-up comes from both the shell and the kernel.
pub const ONE_STOP: Duration = Duration::from_millis(500);

/// [`verbring::Idle`] as a flag's value.
#[derive(Clone, Copy, Debug, ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Idle {
    /// Always spin
    Busy,
    /// Spin, give way on a shared CPU, and sleep after a quiet spell
    Adaptive,
    /// Sleep at once
    Sleep,
}

impl From<Idle> for verbring::Idle {
    fn from(idle: Idle) -> Self {
        match idle {
            Idle::Busy => Self::Busy,
            Idle::Adaptive => Self::Adaptive,
            Idle::Sleep => Self::Sleep,
        }
    }
}

/// Has every flag that takes one of some words take them in any letter case.
fn ignoring_case(command: clap::Command) -> clap::Command {
    let has_words = |flag: &clap::Arg| {
        flag.get_action().takes_values() && !flag.get_possible_values().is_empty()
    };
    command
        .mut_args(|flag| if has_words(&flag) { flag.ignore_case(true) } else { flag })
        .mut_subcommands(ignoring_case)
}

/// Reads these arguments, with flags' words in any letter case.
pub fn parse_from<Cli: Parser>(
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<Cli, clap::Error> {
    Cli::from_arg_matches(&ignoring_case(Cli::command()).try_get_matches_from(arguments)?)
}

/// Reads the command line, or ends the process: with the help, or with one line and status 2.
pub fn parse<Cli: Parser>() -> Cli {
    parse_from(std::env::args_os()).unwrap_or_else(|error| {
        use clap::error::ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand as NoArguments;
        if !error.use_stderr() || error.kind() == NoArguments {
            error.exit();
        }
        let line = one_line(&error);
        _ = writeln!(io::stderr(), "{}: {line}", Cli::command().get_name());
        std::process::exit(2)
    })
}

/// What clap has to say, without its usage.
pub fn one_line(error: &clap::Error) -> Error {
    let text = error.to_string();
    let is_advice = |line: &&str| !line.starts_with("Usage:") && !line.starts_with("For more");
    let words: Vec<_> =
        text.lines().take_while(is_advice).flat_map(str::split_whitespace).collect();
    let line = format!("{}; see --help", words.join(" ").trim_start_matches("error: "));
    Error::new(ErrorKind::InvalidInput, line)
}

/// Writes to standard output. A reader that has gone, such as `head`, makes it fail with `Closed`.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => ErrorKind::Closed.into(),
        _ => cannot("write the output", cause),
    })
}

/// A failure of the system; `what` reads as in "cannot {what}".
pub fn cannot(what: &str, cause: impl Display) -> Error {
    Error::new(ErrorKind::System, format_args!("cannot {what}: {cause}"))
}

// The subcommands that the installer runs. A doc comment would replace the command's own.
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, Subcommand)]
pub enum Generate {
    /// Print a shell's completion script
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    #[command(hide = true)]
    Manual,
}

impl Generate {
    /// The script or page for `Cli`.
    pub fn text<Cli: CommandFactory>(self) -> String {
        let (mut command, mut text) = (Cli::command(), Vec::new());
        let name = command.get_name().to_owned();
        match self {
            Self::Completions { shell } => {
                clap_complete::generate(shell, &mut command, name, &mut text);
            }
            Self::Manual => write_manual(command, &mut text).expect("a vector takes any write"),
        }
        String::from_utf8_lossy(&text).into_owned()
    }
}

/// One page, with a section for each subcommand.
fn write_manual(command: clap::Command, out: &mut Vec<u8>) -> io::Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let page = clap_mangen::Man::new(command.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_description_section(out)?;
    for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        let (page, mut sections) = (clap_mangen::Man::new(subcommand.clone()), Vec::new());
        page.render_synopsis_section(&mut sections)?;
        page.render_description_section(&mut sections)?;
        page.render_options_section(&mut sections)?;
        writeln!(out, ".SH \"{} {}\"", command.get_name(), subcommand.get_name())?;
        out.extend(String::from_utf8_lossy(&sections).replace("\n.SH ", "\n.SS ").bytes());
    }
    Ok(())
}
