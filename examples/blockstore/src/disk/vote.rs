//! What a block holds, by the tags of its replicas.

use crate::block::{INHERITED, SALVAGED, Sum, Tag, UNKNOWN, UNWRITTEN};

/// One replica's tag, unless that is damaged.
#[derive(Clone, Copy)]
pub(super) struct Vote {
    pub tag: Tag,
    pub is_rebuilding: bool,
}

/// [`UNKNOWN`] if the tags cannot say. `are_all` is whether no other replica is waited for.
pub(super) fn vote(votes: &[Vote], copies: usize, are_all: bool) -> Sum {
    // A node that is being rebuilt can show that a write was made, but not that none was.
    let whole = || votes.iter().filter(|it| !it.is_rebuilding).map(|it| it.tag);
    let Some(first) = whole().next() else { return UNKNOWN };
    let written = votes.iter().map(|it| it.tag).filter(|tag| tag.version > SALVAGED);
    if let Some(newest) = written.max_by_key(|tag| tag.version) {
        return newest.sum;
    }
    // Format 1 had no versions, so only numbers can decide.
    let inherited = || whole().filter(|tag| tag.version <= INHERITED);
    let voters = inherited().count();
    let wins = |tag: &Tag| {
        let agreed = inherited().filter(|other| other.sum == tag.sum).count();
        (agreed == voters && (are_all || tag.version == UNWRITTEN)) || 2 * agreed > copies
    };
    if voters == 0 { first.sum } else { inherited().find(wins).map_or(UNKNOWN, |tag| tag.sum) }
}

/// What most replicas have. If that is not the newest write, then that was never acknowledged.
pub(super) fn majority(votes: &[Vote], copies: usize) -> Option<Sum> {
    let sums = || votes.iter().filter(|it| !it.is_rebuilding).map(|it| it.tag.sum);
    sums().find(|&sum| 2 * sums().filter(|&other| other == sum).count() > copies)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::block::Version;

    #[test]
    fn the_newest_write_wins_then_the_majority_then_what_was_salvaged() {
        let whole = |version: Version, sum| Vote {
            tag: Tag { version, sum, lacks_data: false },
            is_rebuilding: false,
        };
        let rebuilding = |version, sum| Vote { is_rebuilding: true, ..whole(version, sum) };
        for (votes, expected) in [
            (vec![whole((5, 9), 1), whole((6, 1), 2), whole((5, 9), 1)], 2),
            (vec![whole(INHERITED, 1), whole(INHERITED, 1), whole((5, 1), 2)], 2),
            (vec![whole((5, 1), 1), rebuilding((5, 2), 2)], 2),
            (vec![whole(INHERITED, 1), whole(INHERITED, 2), whole(INHERITED, 2)], 2),
            (vec![whole(INHERITED, 1), whole(UNWRITTEN, 2), whole(UNWRITTEN, 2)], 2),
            (vec![whole(INHERITED, 1), whole(INHERITED, 2), whole(INHERITED, 3)], UNKNOWN),
            (vec![whole(INHERITED, 1), whole(UNWRITTEN, 2), rebuilding(UNWRITTEN, 2)], UNKNOWN),
            (vec![whole(INHERITED, 1), rebuilding(UNWRITTEN, 2), rebuilding(UNWRITTEN, 2)], 1),
            (vec![rebuilding((5, 1), 1), rebuilding(UNWRITTEN, 2)], UNKNOWN),
            (vec![whole(SALVAGED, 1), whole(SALVAGED, 1), whole((5, 1), 2)], 2),
            (vec![whole(SALVAGED, 1), whole(SALVAGED, 2)], 1),
            (vec![], UNKNOWN),
        ] {
            assert_eq!(vote(&votes, 3, true), expected);
        }
        let alone = |version| vote(&[whole(version, 1)], 2, false);
        assert_eq!([INHERITED, UNWRITTEN, (5, 1)].map(alone), [UNKNOWN, 1, 1]);
    }
}
