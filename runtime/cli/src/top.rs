//! `verbring top`.

use crate::{Socket, cannot, print, show};
use clap::Args;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::Signals;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};
use verbring::{Daemon, Result, Stats};
use verbring_cli::units;

/// The first rates come this soon, however long the interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

/// The other screen, no cursor and no wrapping; and back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    socket: Socket,
    /// The time between updates
    #[arg(short = 'd', long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = units::parse_span)]
    interval: Duration,
    /// Print this many updates one after another, and end
    #[arg(short = 'n', long, value_name = "N", value_parser = units::parse_count)]
    count: Option<u64>,
}

struct Sampler {
    socket: PathBuf,
    last: Option<(Stats, Instant)>,
    interval: Duration,
    pause: Duration,
}

impl Sampler {
    fn sample(&self) -> Result<(Stats, Instant)> {
        Daemon::stats_at(&self.socket).map(|stats| (stats, Instant::now()))
    }

    /// Waits out the interval, and shows what happened in it.
    fn next_frame(&mut self) -> Result<String> {
        let before = self.last.take().map_or_else(|| self.sample(), Ok);
        thread::sleep(std::mem::replace(&mut self.pause, self.interval));
        let ((before, then), (stats, now)) = (before?, self.sample()?);
        let frame = show::tables(&stats, Some((&before, now - then)));
        self.last = Some((stats, now));
        Ok(frame)
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (socket, interval) = (options.socket.path.clone(), options.interval);
    let mut sampler = Sampler { socket, last: None, interval, pause: interval.min(FIRST_INTERVAL) };
    sampler.last = Some(sampler.sample()?);
    if options.count.is_none() && io::stdout().is_terminal() {
        return run_live(sampler);
    }
    (0..options.count.unwrap_or(u64::MAX)).try_for_each(|_| print(&(sampler.next_frame()? + "\n")))
}

enum Event {
    Frame(String),
    Resized,
    Quit,
}

/// Sampling has its own thread, so that a daemon that does not answer cannot hold up a quit.
fn run_live(mut sampler: Sampler) -> Result<()> {
    let socket = show::plain(&sampler.socket.to_string_lossy());
    let title = format!("verbring top: {socket} (q quits)");
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH])
        .map_err(|cause| cannot("catch signals", cause))?;
    let screen = Screen::enter()?;
    let (sender, events) = sync_channel(1);
    feed(&sender, move || {
        Some(Event::Frame(sampler.next_frame().unwrap_or_else(|error| error.to_string())))
    });
    feed(&sender, move || match signals.forever().next()? {
        SIGWINCH => Some(Event::Resized),
        _ => Some(Event::Quit),
    });
    feed(&sender, || {
        let mut keys = io::stdin().lock().bytes().map_while(Result::ok);
        keys.find(|key| key.eq_ignore_ascii_case(&b'q')).map(|_| Event::Quit)
    });
    let mut frame = String::new();
    for event in events {
        match event {
            Event::Frame(next) => frame = next,
            Event::Resized => {}
            Event::Quit => break,
        }
        screen.draw(&title, &frame)?;
    }
    Ok(())
}

fn feed(sender: &SyncSender<Event>, mut next: impl FnMut() -> Option<Event> + Send + 'static) {
    let sender = sender.clone();
    thread::spawn(move || while next().is_some_and(|event| sender.send(event).is_ok()) {});
}

/// The terminal's settings, which are put back when this is dropped.
struct Screen(Option<Termios>);

impl Screen {
    fn enter() -> Result<Self> {
        let screen = Self(termios::tcgetattr(io::stdin()).ok());
        if let Some(mut keys) = screen.0.clone() {
            keys.local_modes -= LocalModes::ECHO | LocalModes::ICANON;
            keys.special_codes[SpecialCodeIndex::VMIN] = 1;
            // Suspending would leave the shell on this screen.
            keys.special_codes[SpecialCodeIndex::VSUSP] = libc::_POSIX_VDISABLE;
            _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &keys);
        }
        print(ENTER).map(|()| screen)
    }

    fn draw(&self, title: &str, frame: &str) -> Result<()> {
        let size = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_row > 1);
        let (rows, columns) =
            size.map_or((24, 80), |size| (size.ws_row.into(), size.ws_col.into()));
        let mut lines: Vec<_> = [title, ""].into_iter().chain(frame.lines()).collect();
        let more = format!("and {} more lines", (lines.len() + 1).saturating_sub(rows));
        if lines.len() > rows {
            lines.splice(rows - 1.., [more.as_str()]);
        }
        let paint = |line: &&str| {
            let style = if show::is_heading(line) { "\x1b[1m" } else { "" };
            format!("\x1b[2K{style}{}\x1b[m", line.chars().take(columns).collect::<String>())
        };
        let body = lines.iter().map(paint).collect::<Vec<_>>().join("\n");
        print(&format!("\x1b[H{body}{}", if lines.len() < rows { "\n\x1b[J" } else { "" }))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = print(LEAVE);
        if let Some(saved) = &self.0 {
            _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, saved);
        }
    }
}
