//! Which sources are polled on every turn. The others are parked, and signal by fd.

/// How many of the most recently active are polled through a lull, and for how long while another
/// is busy.
const FAVOURED: usize = 4;
const FAVOURED_LULL: u64 = 100_000_000;
/// How long any other is polled in vain.
pub(super) const LULL: u64 = 200_000;

const PARKED: u64 = u64::MAX;

pub(super) struct HotSet {
    members: Vec<u32>,
    active_at: Vec<u64>,
    is_contested: bool,
}

impl HotSet {
    pub(super) fn new(sources: usize) -> Self {
        let (members, active_at) = (Vec::with_capacity(sources), vec![PARKED; sources]);
        Self { members, active_at, is_contested: false }
    }

    /// Makes room for one more source, parked.
    pub(super) fn grow(&mut self) {
        self.active_at.push(PARKED);
        self.members.reserve(self.active_at.len() - self.members.len());
    }

    #[inline(always)]
    pub(super) fn get(&self, nth: usize) -> Option<usize> {
        self.members.get(nth).map(|&source| source as usize)
    }

    #[inline(always)]
    pub(super) fn members(&self) -> &[u32] {
        &self.members
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = usize> {
        self.members.iter().map(|&source| source as usize)
    }

    #[inline(always)]
    pub(super) fn contains(&self, source: usize) -> bool {
        self.active_at[source] != PARKED
    }

    /// Returns whether it was parked. A lone member need not be touched.
    #[inline(always)]
    pub(super) fn touch(&mut self, source: usize, now: u64) -> bool {
        let was_parked = std::mem::replace(&mut self.active_at[source], now) == PARKED;
        if was_parked {
            self.join(source, now);
        }
        was_parked
    }

    #[cold]
    fn join(&mut self, source: usize, now: u64) {
        if let [lone] = self.members[..] {
            self.active_at[lone as usize] = now;
        }
        self.members.push(source as u32);
    }

    pub(super) fn remove(&mut self, source: usize) {
        if std::mem::replace(&mut self.active_at[source], PARKED) != PARKED {
            self.members.retain(|&member| member as usize != source);
        }
    }

    /// A busy source found no place, so the next look for a quiet one favours none.
    pub(super) fn contest(&mut self) {
        self.is_contested = true;
    }

    /// Time in which all were quiet counts against none: polling them cost nobody anything.
    fn forgive_silence(&mut self, now: u64) {
        let latest = self.iter().map(|source| self.active_at[source]).max().unwrap_or(now);
        let silence = now.saturating_sub(latest);
        if silence > LULL {
            self.members.iter().for_each(|&source| self.active_at[source as usize] += silence);
        }
    }

    /// Takes out the source that has been quiet longest, if that is too long. The caller arms it,
    /// looks once more, and touches it if there is work after all.
    pub(super) fn pop_quiet(&mut self, now: u64) -> Option<usize> {
        let is_contested = std::mem::take(&mut self.is_contested);
        let lull = match self.members.len() {
            0 | 1 => return None,
            2..=FAVOURED if !is_contested => {
                self.forgive_silence(now);
                FAVOURED_LULL
            }
            _ => LULL,
        };
        let active_at = |member: &u32| self.active_at[*member as usize];
        // Among many, any that is quiet will do, which keeps parking them all linear.
        let quiet = |member: &u32| now.saturating_sub(active_at(member)) > lull;
        let place = match self.members.len() > 4 * FAVOURED {
            true => self.members.iter().rposition(quiet)?,
            false => {
                (0..self.members.len()).min_by_key(|&place| active_at(&self.members[place]))?
            }
        };
        let source = quiet(&self.members[place]).then(|| self.members.swap_remove(place))? as usize;
        self.active_at[source] = PARKED;
        Some(source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_favourite_is_parked_only_for_being_quiet_beside_a_busy_one() {
        let (mut hot, resumed) = (HotSet::new(2), 10 * FAVOURED_LULL);
        (0..2).for_each(|source| _ = hot.touch(source, 0));
        assert_eq!(hot.pop_quiet(resumed), None);
        for (later, parked) in [(FAVOURED_LULL, None), (FAVOURED_LULL + 1, Some(1))] {
            hot.touch(0, resumed + later);
            assert_eq!(hot.pop_quiet(resumed + later), parked);
        }
    }

    #[test]
    fn quiet_favourites_give_way_to_a_busy_source_that_has_no_place() {
        let mut hot = HotSet::new(3);
        (0..3).for_each(|source| _ = hot.touch(source, source as u64));
        hot.contest();
        assert_eq!([(); 2].map(|()| hot.pop_quiet(2 * LULL)), [Some(0), None]);
    }
}
