use super::{Arena, FdKind, LostWrites, Mapping, PAGE, Placement, STRIDE, Span};
use crate::testing::seeded;
use proptest::prelude::*;
use std::ops::Range;
use std::os::fd::AsFd;

const FIRST: usize = 64;
const GENERAL: usize = 6 * STRIDE / PAGE;
const RESERVE: usize = 2 * STRIDE / PAGE;

fn arena() -> Arena {
    Arena::new(FIRST * PAGE, GENERAL * PAGE, RESERVE * PAGE)
}

#[derive(Clone, Debug)]
enum Step {
    Take { pages: usize, for_reply: bool },
    Give(prop::sample::Index),
    Pick(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let pages = prop_oneof![4 => 1..4_usize, 2 => 1..=66_usize, 1 => 60..=GENERAL + 1];
    prop_oneof![
        3 => (pages, any::<bool>()).prop_map(|(pages, for_reply)| Step::Take { pages, for_reply }),
        2 => any::<prop::sample::Index>().prop_map(Step::Give),
        1 => (1..=64_usize).prop_map(Step::Pick),
    ]
}

/// A short run lies within one stride, and a long one starts on one.
fn fits(used: &[bool], part: Range<usize>, pages: usize) -> bool {
    let stride = STRIDE / PAGE;
    let is_placed = |start: usize| start.is_multiple_of(stride) || start % stride + pages <= stride;
    let is_free =
        |start: usize| start + pages <= part.end && !used[start..][..pages].contains(&true);
    part.clone().any(|start| is_placed(start) && is_free(start))
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn runs_never_overlap_and_are_found_whenever_they_fit(steps in prop::collection::vec(step(), 0..150)) {
        let (arena, mut used, mut held) = (arena(), [false; GENERAL + RESERVE], Vec::new());
        for step in steps {
            match step {
                Step::Take { pages, for_reply } => {
                    let in_general = fits(&used, 0..GENERAL, pages);
                    let in_reserve = for_reply && fits(&used, GENERAL..GENERAL + RESERVE, pages);
                    let taken = arena.take(pages, for_reply);
                    prop_assert_eq!(taken.is_some(), in_general || in_reserve);
                    let Some(page) = taken else { continue };
                    prop_assert_eq!(page - FIRST + pages <= GENERAL, in_general);
                    prop_assert!(!used[page - FIRST..][..pages].contains(&true));
                    used[page - FIRST..][..pages].fill(true);
                    held.push((page, pages));
                }
                Step::Pick(pages) => _ = arena.pick_next(pages),
                Step::Give(_) if held.is_empty() => {}
                Step::Give(which) => {
                    let (page, pages) = held.swap_remove(which.index(held.len()));
                    arena.give(page, pages);
                    used[page - FIRST..][..pages].fill(false);
                }
            }
            prop_assert_eq!(arena.pages_in_use(), used.iter().filter(|&&used| used).count());
        }
        held.into_iter().for_each(|(page, pages)| arena.give(page, pages));
        prop_assert_eq!(arena.take(GENERAL, false), Some(FIRST));
    }
}

#[test]
fn a_picked_run_is_used_up_before_pages_that_were_freed_since() {
    let arena = arena();
    let held = arena.take(3, false).unwrap();
    let picked = arena.pick_next(5).unwrap();
    arena.give(held, 3);
    let taken = [2, 2, 2, 1, 1].map(|pages| arena.take(pages, false).unwrap());
    assert_eq!(taken, [picked, picked + 2, held, picked + 4, held + 2]);
}

#[test]
fn pages_taken_in_turn_come_round_late_and_keep_to_a_small_part_of_the_arena() {
    for (mib, cycle) in [(2, 1), (8, 128), (64, 512), (1024, 512)] {
        let arena = Arena::new(FIRST * PAGE, mib << 20, 0);
        for nth in 0..2000 {
            let page = arena.take_in_turn(1).unwrap();
            assert_eq!(page, FIRST + nth % cycle, "in {mib} MiB");
            arena.give(page, 1);
        }
    }
}

#[test]
fn a_picked_run_comes_before_the_turn() {
    let arena = Arena::new(0, 64 << 20, 0);
    (0..9).for_each(|_| arena.give(arena.take_in_turn(1).unwrap(), 1));
    assert_eq!((arena.pick_next(1), arena.whose_turn(1)), (Some(0), 9));
    assert_eq!([1, 1].map(|pages| arena.take_in_turn(pages).unwrap()), [0, 9]);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn turns_never_overlap_and_reach_every_page(
        steps in prop::collection::vec((1..=16_usize, any::<Option<prop::sample::Index>>()), 0..600),
    ) {
        let (arena, mut used, mut held) = (Arena::new(0, 8192 * PAGE, 0), [false; 8192], Vec::new());
        for (pages, given) in steps {
            let page = arena.take_in_turn(pages).unwrap();
            prop_assert!(!used[page..][..pages].contains(&true));
            used[page..][..pages].fill(true);
            held.push((page, pages));
            if let Some((page, pages)) = given.map(|it| held.swap_remove(it.index(held.len()))) {
                arena.give(page, pages);
                used[page..][..pages].fill(false);
            }
        }
        let left = std::iter::from_fn(|| arena.take_in_turn(1)).count();
        prop_assert_eq!(left, used.iter().filter(|&&used| !used).count());
    }
}

#[test]
fn small_buffers_leave_the_room_for_a_large_one_in_one_piece() {
    let arena = arena();
    let large = arena.take(GENERAL / 2, false).unwrap();
    for _ in 0..GENERAL / 2 {
        arena.take(1, false).unwrap();
    }
    arena.give(large, GENERAL / 2);
    assert_eq!(arena.take(GENERAL / 2, false), Some(large));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn buffers_that_are_kept_stay_packed_while_others_come_and_go(
        steps in prop::collection::vec((1..=4_usize, 1..=70_usize), 300),
    ) {
        let (arena, mut kept) = (Arena::new(0, 48 << 20, 0), 0);
        for (pages, passing) in steps {
            kept += pages;
            let page = arena.take(pages, false).unwrap();
            prop_assert!(page < kept + kept / 16, "page {page}, with {kept} kept");
            arena.give(arena.take(passing, false).unwrap(), passing);
        }
    }
}

#[test]
fn a_forked_child_that_drops_a_mapping_keeps_what_it_has_put_there() {
    let mapping = Mapping::create("test", PAGE, Placement::default()).unwrap().0;
    let (place, flags) = (mapping.as_ptr(), libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED);
    let mut status = -1;
    // SAFETY: the child makes only system calls, on a page that is a hole in its memory.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::mmap(place.cast(), PAGE, libc::PROT_READ, flags, -1, 0);
            drop(mapping);
            libc::_exit(libc::msync(place.cast(), PAGE, libc::MS_ASYNC));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0, "the child's own page was unmapped");
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_copy_is_a_memmove_wherever_it_lies_in_its_pages(
        pages in [0..4_usize, 0..4],
        offsets in [0..48_usize, 0..48],
        len in 0..3 * PAGE,
    ) {
        let [from, into] = [0, 1].map(|end| pages[end] * PAGE + offsets[end]);
        let mut bytes: Vec<u8> = (0..7 * PAGE).map(|at| (at % 251) as u8).collect();
        let mut expected = bytes.clone();
        expected.copy_within(from..from + len, into);
        // SAFETY: the bytes outlive the span, and are not borrowed meanwhile.
        let all = unsafe { Span::new(bytes.as_mut_ptr(), bytes.len(), Span::PRIVATE) };
        all.skip(into).copy_from(all.cut(from, len));
        prop_assert!(bytes == expected);
    }
}

#[test]
fn a_failed_sync_counts_for_all_that_was_added_of_its_file() {
    let folder = std::env::current_exe().unwrap().with_file_name("");
    let [file, other] = [(); 2].map(|()| tempfile::NamedTempFile::new_in(&folder).unwrap());
    let add = |file: &tempfile::NamedTempFile| {
        file.as_file().set_len(PAGE as u64).unwrap();
        Mapping::of_fd(file.as_fd(), FdKind::File).unwrap()
    };
    let (memories, lost) = ([&file, &file, &other].map(add), &mut LostWrites::default());
    assert!(memories[0].persist(0..PAGE, lost));
    // The kernel refuses a range that wraps around.
    assert!(!memories[0].persist(0..usize::MAX - 64 * PAGE, lost));
    assert_eq!(memories.map(|it| it.persist(0..PAGE, lost)), [false, false, true]);
    assert!(add(&file).persist(0..PAGE, lost));
}

#[test]
fn a_child_that_is_forked_while_memory_is_faulted_in_does_not_keep_it() {
    let name = "forked-meanwhile";
    let fork = || {
        let fds = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        let is_it = |it: std::path::PathBuf| it.to_string_lossy().contains(name);
        let fd = { fds }.find(|fd| fd.read_link().is_ok_and(is_it)).unwrap();
        let (fd, mut status) = (fd.file_name().unwrap().to_str().unwrap().parse().unwrap(), -1);
        // SAFETY: the child makes only system calls.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit((libc::fcntl(fd, libc::F_GET_SEALS) >= 0).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0, "the child has the memfd");
        Ok(())
    };
    Mapping::create_while(name, PAGE, Placement::default(), &fork).unwrap();
}
