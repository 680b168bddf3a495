//! Whose devices are polled. A device has no hint, so each that is in use costs every poll a look.
//! The others are armed, and signal by fd.

/// This many are polled however quiet they are, so that a lone client never waits for an fd.
const KEPT: usize = 4;
/// How long any other is polled in vain: far longer than a disk takes.
const LULL: u64 = 100_000_000;

#[derive(Default)]
pub(super) struct DeviceSet {
    /// Clients, by their places.
    polled: Vec<u32>,
    /// By place: `None` if it is not polled, or else whether it was active in this round.
    was_active: Vec<Option<bool>>,
    round_ends: u64,
}

impl DeviceSet {
    #[inline]
    pub(super) fn get(&self, nth: usize) -> Option<u32> {
        self.polled.get(nth).copied()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = u32> {
        self.polled.iter().copied()
    }

    /// A client that has devices has had work.
    #[inline]
    pub(super) fn touch(&mut self, client: u32) {
        match self.was_active.get_mut(client as usize) {
            Some(Some(was_active)) => *was_active = true,
            _ => self.add(client),
        }
    }

    /// It allocates only for a place that has never had a device.
    #[cold]
    fn add(&mut self, client: u32) {
        self.was_active.resize(self.was_active.len().max(client as usize + 1), None);
        self.polled.reserve(self.was_active.len() - self.polled.len());
        self.was_active[client as usize] = Some(true);
        self.polled.push(client);
    }

    pub(super) fn remove(&mut self, client: u32) {
        self.polled.retain(|&other| other != client);
        self.was_active.get_mut(client as usize).map(Option::take);
    }

    /// Takes out a client that was quiet for all of a round, which ends when there is none.
    pub(super) fn pop_quiet(&mut self, now: u64) -> Option<u32> {
        if now < self.round_ends {
            return None;
        }
        let quiet =
            self.polled.iter().rposition(|&client| self.was_active[client as usize] == Some(false));
        if let Some(nth) = quiet.filter(|_| self.polled.len() > KEPT) {
            return Some(self.take(nth));
        }
        self.round_ends = now + LULL;
        self.polled.iter().for_each(|&client| self.was_active[client as usize] = Some(false));
        None
    }

    /// Takes out one beyond those that are kept, so that the next sleep has few to arm.
    pub(super) fn pop_surplus(&mut self) -> Option<u32> {
        (self.polled.len() > KEPT).then(|| self.take(0))
    }

    fn take(&mut self, nth: usize) -> u32 {
        let client = self.polled.remove(nth);
        self.was_active[client as usize] = None;
        client
    }
}
