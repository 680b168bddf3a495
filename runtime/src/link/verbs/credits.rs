//! Flow control: a packet is sent only into a receive buffer that is known to be posted.
//!
//! A packet of frames spends a credit. Every packet returns the credits that its sender owes.
//! When there is no packet to carry them, an *update* does, in a buffer that is kept for it.
//! An update spends no credit and is never answered, so updates cannot breed. The next one may go
//! once any packet has acknowledged it, and a peer cannot spend what it brought without sending
//! such a packet, so a peer that is out of credits can always be given more.

use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian::U16};

/// The most credits that one peer is lent.
const MAX_WINDOW: u16 = 64;

const UPDATE: u16 = 1;
/// The peer's last update has arrived, and its buffer is free again.
const ACKNOWLEDGES: u16 = 2;
/// The sender had more to send, and no credit.
const STARVED: u16 = 4;

/// The start of every packet.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    granted: U16,
    /// Unspent credits that the sender gives up.
    returned: U16,
    flags: U16,
    reserved: U16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Packet {
    Frames,
    Update,
    /// No frames: spends one credit and gives the others back.
    GiveBack,
}

/// When the peer needs an update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    None,
    /// Its only credit is spent, but an answer that would return it is likely to follow.
    Soon,
    Now,
}

/// The peer sent a packet that it had no credit for.
#[derive(Debug)]
pub(super) struct Overspent;

/// The SRQ's buffers beyond the connections' floors.
#[derive(Debug)]
pub(super) struct Lender {
    spare: u32,
    all: u32,
    /// The connections that have a loan.
    borrowers: u32,
    /// Lowered when a connection finds nothing to borrow, so that larger windows shrink.
    ceiling: u16,
}

impl Lender {
    pub(super) fn new() -> Self {
        Self { spare: 0, all: 0, borrowers: 0, ceiling: MAX_WINDOW }
    }

    pub(super) fn add(&mut self, buffers: u32) {
        (self.spare, self.all) = (self.spare + buffers, self.all + buffers);
    }

    /// The window that every borrower can have, and one more connection too.
    fn fair_window(&self) -> u16 {
        (1 + self.all / (self.borrowers + 1)).min(MAX_WINDOW.into()) as u16
    }

    pub(super) fn tick(&mut self) {
        self.ceiling = MAX_WINDOW;
    }
}

/// Both directions of one connection.
#[derive(Debug, Default)]
pub(super) struct Credits {
    available: u16,
    may_update: bool,
    /// What the next header has to say.
    flags: u16,
    /// The buffers behind the peer's credits.
    window: u16,
    /// The peer's credits, those in packets on their way in either direction included.
    promised: u16,
    /// Whether the window is one buffer and a loan, rather than fixed.
    borrows: bool,
    update_due: bool,
    /// Packets of frames since the last tick.
    sent: u32,
    received: u32,
    quiet_ticks: u8,
}

impl Credits {
    /// `promised` of the `window` were granted in the handshake.
    pub(super) fn new(window: u16, promised: u16, borrows: bool) -> Self {
        Self { may_update: true, window, promised, borrows, ..Self::default() }
    }

    /// What the peer granted in the handshake.
    pub(super) fn start(&mut self, available: u16) {
        self.available = available;
    }

    /// The most packets that an honest peer can have on their way.
    pub(super) fn capacity(&self) -> usize {
        usize::from(self.window) + 1
    }

    /// Whether a packet of frames may be started. A refusal is reported to the peer.
    #[inline]
    pub(super) fn ask(&mut self, being_filled: bool) -> bool {
        let granted = self.available > u16::from(being_filled);
        if !granted {
            self.flags |= STARVED;
        }
        granted
    }

    /// Accounts for a packet that is about to be posted. Every buffer that the peer's packets
    /// came in must have been made good.
    #[inline]
    pub(super) fn stamp(&mut self, packet: Packet) -> Header {
        let mut header =
            Header { granted: (self.window - self.promised).into(), ..Header::default() };
        match packet {
            Packet::Frames => {
                self.available -= 1;
                self.sent = self.sent.wrapping_add(1);
            }
            Packet::Update => {
                self.may_update = false;
                self.flags |= UPDATE;
            }
            Packet::GiveBack => header.returned.set(std::mem::take(&mut self.available) - 1),
        }
        header.flags.set(std::mem::take(&mut self.flags));
        (self.promised, self.update_due) = (self.window, false);
        header
    }

    /// Accounts for a packet that has arrived.
    #[inline]
    pub(super) fn receive(
        &mut self,
        header: Header,
        lender: &mut Lender,
    ) -> Result<Need, Overspent> {
        let flags = header.flags.get();
        if flags & UPDATE == 0 {
            let spent = header.returned.get().saturating_add(1);
            self.promised = self.promised.checked_sub(spent).ok_or(Overspent)?;
            self.received = self.received.wrapping_add(1);
            if spent > 1 {
                self.shrink(1, lender);
            } else if self.window > lender.ceiling {
                self.shrink(lender.ceiling, lender);
            }
        } else if self.flags & ACKNOWLEDGES == 0 {
            self.flags |= ACKNOWLEDGES;
        } else {
            return Err(Overspent);
        }
        self.available = self.available.saturating_add(header.granted.get());
        self.may_update |= flags & ACKNOWLEDGES != 0;
        let starved = flags & STARVED != 0;
        if starved {
            self.grow(lender);
        }
        Ok(if self.promised > self.window / 4 || !self.may_update {
            Need::None
        } else if self.window == 1 && !starved {
            Need::Soon
        } else {
            self.update_due = true;
            Need::Now
        })
    }

    /// Ends the wait after [`Need::Soon`], and returns whether an update is due. A busy peer
    /// whose answers take this long is lent enough to need no more updates.
    pub(super) fn stop_waiting(&mut self, lender: &mut Lender) -> bool {
        if self.promised == 0 && self.may_update {
            self.update_due = true;
            if self.received > 1 {
                self.grow(lender);
            }
        }
        self.update_due()
    }

    #[inline]
    pub(super) fn update_due(&self) -> bool {
        self.update_due && self.promised < self.window
    }

    #[inline]
    pub(super) fn can_send(&self) -> bool {
        self.available > 0
    }

    /// Repays what is borrowed and unused. Returns whether this side has long held credits that
    /// it does not need; a keepalive now and then is no need.
    pub(super) fn tick(&mut self, lender: &mut Lender) -> bool {
        if std::mem::take(&mut self.received) <= 1 && self.promised > 0 {
            self.shrink(1, lender);
        }
        let quiet = std::mem::take(&mut self.sent) <= 1;
        self.quiet_ticks = if quiet { self.quiet_ticks.saturating_add(1) } else { 0 };
        self.quiet_ticks >= 4 && self.available > 1
    }

    /// For a connection that can receive no more.
    pub(super) fn repay(&mut self, lender: &mut Lender) {
        self.promised = 0;
        self.shrink(1, lender);
    }

    fn grow(&mut self, lender: &mut Lender) {
        if !self.borrows {
            return;
        }
        let wanted = (8 * self.window).min(lender.ceiling).saturating_sub(self.window);
        let lent = lender.spare.min(wanted.into());
        lender.spare -= lent;
        lender.borrowers += u32::from(self.window == 1 && lent != 0);
        self.window += lent as u16;
        if lent < wanted.into() {
            lender.ceiling = lender.ceiling.min(lender.fair_window().max(2 * self.window));
        }
    }

    fn shrink(&mut self, towards: u16, lender: &mut Lender) {
        if self.borrows {
            let window = towards.max(self.promised);
            lender.spare += u32::from(self.window - window);
            lender.borrowers -= u32::from(self.window > 1 && window == 1);
            self.window = window;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::VecDeque;

    #[test]
    fn a_header_has_the_bytes_of_version_1() {
        let mut credits = Credits::new(3, 1, false);
        credits.start(6);
        assert_eq!(credits.stamp(Packet::GiveBack).as_bytes(), [2, 0, 5, 0, 0, 0, 0, 0]);
        assert_eq!(credits.stamp(Packet::Update).as_bytes(), [0, 0, 0, 0, 1, 0, 0, 0]);
        assert_eq!([ACKNOWLEDGES, STARVED], [2, 4]);
    }

    struct Side {
        credits: Credits,
        lender: Lender,
        inbox: VecDeque<Header>,
        waiting: u32,
        updates: u32,
    }

    struct Link([Side; 2]);

    impl Link {
        fn new(lendable: u32) -> Self {
            Self([(); 2].map(|()| {
                let (mut credits, mut lender) = (Credits::new(1, 1, true), Lender::new());
                credits.start(1);
                lender.add(lendable);
                Side { credits, lender, inbox: VecDeque::new(), waiting: 0, updates: 0 }
            }))
        }

        fn post(&mut self, from: usize, packet: Packet) {
            let header = self.0[from].credits.stamp(packet);
            let peer = &mut self.0[1 - from];
            peer.inbox.push_back(header);
            assert!(peer.inbox.len() <= peer.credits.capacity(), "an RNR");
        }

        fn flush(&mut self, at: usize) {
            while self.0[at].waiting > 0 && self.0[at].credits.ask(false) {
                self.0[at].waiting -= 1;
                self.post(at, Packet::Frames);
            }
            if self.0[at].credits.update_due() {
                self.0[at].updates += 1;
                self.post(at, Packet::Update);
            }
        }

        fn receive(&mut self, at: usize) {
            let side = &mut self.0[at];
            if let Some(header) = side.inbox.pop_front() {
                side.credits.receive(header, &mut side.lender).expect("an honest peer");
            }
        }

        fn stop_waiting(&mut self, at: usize) {
            let side = &mut self.0[at];
            side.credits.stop_waiting(&mut side.lender);
        }

        fn tick(&mut self, at: usize) {
            let side = &mut self.0[at];
            if side.credits.tick(&mut side.lender) {
                self.post(at, Packet::GiveBack);
            }
        }

        /// Runs until nothing is on its way, which must happen.
        fn settle(&mut self) {
            for _ in 0..10_000 {
                for at in 0..2 {
                    self.receive(at);
                    self.stop_waiting(at);
                    self.flush(at);
                }
                if self.0.iter().all(|side| side.inbox.is_empty()) {
                    return;
                }
            }
            panic!("updates breed");
        }
    }

    #[test]
    fn calls_at_depth_one_need_no_update() {
        let mut link = Link::new(0);
        for at in [0, 1].repeat(100) {
            link.receive(at);
            link.flush(at);
            link.0[at].waiting = 1;
            link.flush(at);
        }
        assert!(link.0.iter().all(|side| side.waiting == 0 && side.updates == 0));
    }

    #[test]
    fn overspending_is_noticed() {
        for flags in [0, UPDATE] {
            let (mut credits, lender) = (Credits::new(1, 1, true), &mut Lender::new());
            let header = Header { flags: flags.into(), ..Header::default() };
            assert!(credits.receive(header, lender).is_ok());
            assert!(credits.receive(header, lender).is_err());
        }
    }

    #[test]
    fn a_hoarder_makes_room_for_a_newcomer() {
        let mut lender = Lender::new();
        lender.add(7);
        let starved = Header { flags: (STARVED | ACKNOWLEDGES).into(), ..Header::default() };
        let [mut hoarder, mut newcomer] = [(); 2].map(|()| Credits::new(1, 1, true));
        for _ in 0..20 {
            for credits in [&mut hoarder, &mut newcomer] {
                credits.receive(starved, &mut lender).unwrap();
                credits.stamp(Packet::Update);
            }
            lender.tick();
            newcomer.grow(&mut lender);
        }
        assert!(newcomer.window >= 3, "{newcomer:?}");
    }

    #[test]
    fn a_newcomer_costs_busy_peers_no_more_than_its_share() {
        let mut lender = Lender::new();
        lender.add(96);
        let starved = Header { flags: (STARVED | ACKNOWLEDGES).into(), ..Header::default() };
        let mut peers = [(); 3].map(|()| Credits::new(1, 1, true));
        for count in [2, 3] {
            for nth in (0..count).cycle().take(300) {
                peers[nth].receive(starved, &mut lender).unwrap();
                peers[nth].stamp(Packet::Update);
            }
        }
        assert!(peers.iter().all(|peer| peer.window >= 24), "{peers:?}");
        peers.iter_mut().for_each(|peer| peer.repay(&mut lender));
        assert_eq!((lender.spare, lender.borrowers), (96, 0));
    }

    proptest! {
        #[test]
        fn any_schedule_delivers_everything_and_repays_the_loans(
            lendable in prop_oneof![Just(0), 1..100_u32],
            steps in prop::collection::vec((0..2_usize, 0..8_u8), 0..400),
        ) {
            let mut link = Link::new(lendable);
            for (at, step) in steps {
                match step {
                    0 => link.0[at].waiting += 3,
                    1 | 2 => link.flush(at),
                    3..6 => link.receive(at),
                    6 => link.stop_waiting(at),
                    _ => link.tick(at),
                }
            }
            link.settle();
            prop_assert!(link.0.iter().all(|side| side.waiting == 0), "a deadlock");
            for at in [0, 1].repeat(8) {
                link.tick(at);
                link.settle();
            }
            for side in &link.0 {
                prop_assert_eq!((side.lender.spare, side.credits.available), (lendable, 1));
            }
        }
    }
}
