//! The fast half of a link: the operations through which a reactor drives any kind of it.

use crate::error::{Error, Result};
use crate::memory::{Span, Watch};
use crate::wire::{Progress, Sink, Wire};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

/// The longest that dropping a client waits for its last bytes, such as a goodbye, to get away.
pub(crate) const PARTING: Duration = Duration::from_millis(100);
/// How often it looks meanwhile.
pub(crate) const PARTING_STEP: Duration = Duration::from_millis(1);

/// How a reactor learns that a link has something for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// By a bit of its hints while it is awake, and by the fd while it sleeps.
    Hint,
    /// By the fd alone.
    Fd,
    /// By polling the link's [`Device`].
    Device,
}

/// One connection's link. The defaults suit one that its device receives for.
pub(crate) trait Link: Wire {
    fn signal(&self) -> Signal;

    /// The reactor takes the link on, under the number that a device's events will give it.
    fn adopt(&mut self, _connection: u32, _hint: Option<u32>) {}

    /// Sends what was committed, and tells the peer. Returns whether there is room now for
    /// something that was refused. A failure shows on receiving.
    fn flush(&mut self) -> bool;

    /// For a link that signals by hint: what shows when [`Self::receive`] next has something to do, or
    /// `None` if it may have now. It makes no system call.
    fn watch(&mut self) -> Option<Watch> {
        None
    }

    /// Takes a bounded batch: after [`Self::watch`] gave a watch, only the packet that fires it.
    /// Returns whether frames came, or room was made.
    fn receive(&mut self, _sink: &mut dyn Sink) -> Result<bool> {
        Ok(false)
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Whether the fd has to be watched for room too.
    fn awaits_writable(&self) -> bool {
        false
    }

    /// Whether closing now would lose what was flushed. A device sees to its own links.
    fn has_unsent(&self) -> bool {
        false
    }

    /// Takes whatever made the fd readable, other than frames.
    fn clear_fd(&mut self) {}

    /// Once this is done, nothing touches the client's memory for this link. If it is `Pending`,
    /// [`DeviceEvents::closed`] says when.
    fn close(&mut self) -> Progress;

    /// As [`Self::close`], without waiting for what was sent to arrive.
    fn abort(&mut self) -> Progress {
        self.close()
    }
}

/// What carries many links of one client and is polled for all of them: a NIC. Dropping it stops
/// all DMA before the drop returns.
pub(crate) trait Device: Send {
    /// Valid from when the link is announced until it is closed.
    fn link(&mut self, number: u16) -> &mut dyn Link;

    /// Handles a bounded batch; returns whether there was anything.
    fn poll(&mut self, events: &mut dyn DeviceEvents) -> bool;

    /// Readable after [`Self::arm`] when there is work. A simulated device has none.
    fn fd(&self) -> Option<BorrowedFd<'_>>;

    /// Asks for the fd to become readable on the next completion. The caller polls once more.
    fn arm(&mut self);

    /// Takes the events that made the fd readable.
    fn clear_fd(&mut self);

    /// Called every few milliseconds while it is polled, however seldom that is.
    fn review(&mut self);

    /// Called a few times a second.
    fn tick(&mut self, now: u64);
}

/// What a [`Device`] tells the reactor about the connection that adopted one of its links.
pub(crate) trait DeviceEvents {
    /// As for [`Sink::frames`]. After `false`, no more are wanted.
    fn frames(&mut self, connection: u32, frames: Span) -> bool;
    /// A packet came that held only the link's credits. It may have taken the peer's last one, and
    /// so stands in for a keepalive.
    fn heard(&mut self, _connection: u32) {}
    /// A read, write or withdrawal that was `Pending` has succeeded.
    fn finished(&mut self, connection: u32, tag: u64);
    /// The link has room again, or has something of its own to send: flush it.
    fn writable(&mut self, connection: u32);
    /// The link is broken, or the peer disconnected. Frames that had arrived came first.
    fn failed(&mut self, connection: u32, error: Error);
    /// The last event of a link that was closed. It always comes.
    fn closed(&mut self, connection: u32);
}

/// Hears the events of a device whose client is being dropped.
pub(crate) struct Nobody;

impl DeviceEvents for Nobody {
    /// Their packets bring credits.
    fn frames(&mut self, _: u32, _: Span) -> bool {
        true
    }
    fn finished(&mut self, _: u32, _: u64) {}
    fn writable(&mut self, _: u32) {}
    fn failed(&mut self, _: u32, _: Error) {}
    fn closed(&mut self, _: u32) {}
}

/// A link that is ready for frames.
pub(crate) enum LinkHandle {
    /// Dropping it closes it.
    Own(Box<dyn Link + Send>),
    /// It has to be adopted and closed. A client's devices are numbered as they are announced.
    OnDevice { device: u16, number: u16 },
}

impl LinkHandle {
    /// For when their client's devices are about to be dropped, which closes all of theirs. Closes the
    /// others, once their last bytes have arrived or [`PARTING`] has passed `since` their goodbyes.
    pub(crate) fn part_with<'a>(handles: impl Iterator<Item = &'a mut Self>, since: Instant) {
        let own = |it: &'a mut Self| if let Self::Own(link) = it { Some(link) } else { None };
        let (mut links, deadline) = (Vec::from_iter(handles.filter_map(own)), since + PARTING);
        loop {
            links.retain_mut(|link| {
                link.flush();
                let lingers = link.has_unsent() && Instant::now() < deadline;
                if !lingers {
                    link.close();
                }
                lingers
            });
            if links.is_empty() {
                return;
            }
            std::thread::sleep(PARTING_STEP);
        }
    }

    #[inline]
    pub(crate) fn get<'a>(&'a mut self, devices: &'a mut [Box<dyn Device>]) -> &'a mut dyn Link {
        match self {
            Self::Own(link) => &mut **link,
            Self::OnDevice { device, number } => devices[usize::from(*device)].link(*number),
        }
    }
}
