//! The signals that stop the daemon, whatever state its supervisor left them in.

use crate::cannot;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXCPU};
use signal_hook::iterator::Signals;
use std::mem::MaybeUninit;
use std::time::Instant;
use std::{process, ptr, thread};
use verbring::{Error, ErrorKind, Result};
use verbring_cli::ONE_STOP;

pub(crate) struct Stops(Signals);

impl Stops {
    pub(crate) fn catch() -> Result<Self> {
        // Under `nohup`, a hang-up is meant to be survived.
        let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
        let stops: Vec<_> = [SIGTERM, SIGINT, SIGXCPU].into_iter().chain(hang_up).collect();
        let signals = Signals::new(&stops).map_err(|cause| cannot("catch signals", cause))?;
        unblock(&stops);
        warn_before_cpu_limit();
        Ok(Self(signals))
    }

    /// Returns at the first, with an error if it was a limit. A second ends the process at once.
    pub(crate) fn wait(mut self) -> Result<()> {
        let (first, since) = (self.0.forever().next(), Instant::now());
        let end_at_second = move || {
            // SIGXCPU comes again every second.
            let second =
                self.0.forever().find(|&signal| signal != SIGXCPU && since.elapsed() > ONE_STOP);
            second.map(|signal| process::exit(128 + signal))
        };
        // Without the thread, `--drain` still bounds the wait.
        _ = thread::Builder::new().spawn(end_at_second);
        if first == Some(SIGXCPU) {
            let detail = "the daemon has used up its limit on CPU time; raise `ulimit -t`";
            return Err(Error::new(ErrorKind::LimitReached, detail));
        }
        Ok(())
    }
}

/// A log or a report that outgrows `ulimit -f` then fails to be written, and kills nobody.
pub(crate) fn ignore_file_size_signal() {
    // SAFETY: it installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

fn is_ignored(signal: i32) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: the call only writes the struct, for which all zeros are valid too.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// A mask is inherited through `exec`.
fn unblock(signals: &[i32]) {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: the calls touch only this set, and this thread's mask.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.iter().for_each(|&signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        libc::pthread_sigmask(libc::SIG_UNBLOCK, set.as_ptr(), ptr::null_mut());
    }
}

/// `ulimit -t` sets both limits, and the hard one is SIGKILL. A lower soft one leaves time to stop.
fn warn_before_cpu_limit() {
    let Rlimit { current: Some(soft), maximum: Some(hard @ 2..) } = getrlimit(Resource::Cpu) else {
        return;
    };
    let current = Some(soft.min(hard - (hard / 10).clamp(1, 30)));
    _ = setrlimit(Resource::Cpu, Rlimit { current, maximum: Some(hard) });
}
