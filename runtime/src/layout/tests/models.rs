//! loom runs the shipped queue and sleep flag through their interleavings and weak orderings.

use crate::layout::{Consumer, Header, Producer, queue::ENTRY_WORDS};
use crate::memory::{SleepFlag, Words};
use crate::testing::Contended;
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::{Arc, Notify};
use loom::thread;

fn queue(entries: usize) -> (Producer<AtomicU64>, Consumer<AtomicU64>) {
    let words = Words::leaked(entries * ENTRY_WORDS);
    (Producer::new(words.clone()), Consumer::new(words))
}

fn push(producer: &mut Producer<AtomicU64>, value: u64) {
    producer.push([value << 16, value, 0, 0, 0, 0, 0, value], &Header::from_words(&[value]));
}

/// Checks that the entry, if there is one, is whole.
fn pop(consumer: &mut Consumer<AtomicU64>) -> Option<u64> {
    let (fields, mut header) = (consumer.peek()?, Header::default());
    consumer.advance(&fields, &mut header);
    let value = fields[0] >> 16;
    assert_eq!((fields[1], fields[7], &*header), (value, value, &value.to_ne_bytes()[..]));
    Some(value)
}

fn spin_for(consumer: &mut Consumer<AtomicU64>) -> u64 {
    loop {
        match pop(consumer) {
            Some(value) => return value,
            None => thread::yield_now(),
        }
    }
}

#[test]
fn entry_publishes_itself_and_the_buffer_that_it_names() {
    loom::model(|| {
        let ((mut producer, mut consumer), buffer) = (queue(2), Arc::new(UnsafeCell::new(0)));
        let theirs = Arc::clone(&buffer);
        thread::spawn(move || {
            // SAFETY: loom fails the test if this races with the read below.
            theirs.with_mut(|buffer| unsafe { *buffer = 7 });
            push(&mut producer, 1);
            push(&mut producer, 2);
        });
        assert_eq!(spin_for(&mut consumer), 1);
        // SAFETY: as above.
        assert_eq!(buffer.with(|buffer| unsafe { *buffer }), 7);
        assert_eq!(spin_for(&mut consumer), 2);
    });
}

/// As in a ring, it is the completion that lets the submission's place be used again.
#[test]
fn places_are_used_again_lap_after_lap() {
    static LAST_LAP_WAS_RUN: std::sync::Once = std::sync::Once::new();
    loom::model(|| {
        let ((mut submit, mut take), (mut complete, mut reap)) = (queue(1), queue(1));
        // Either side gives up when it finds nothing; loom also tries the orders in which neither does.
        thread::spawn(move || {
            while let Some(value) = pop(&mut take) {
                push(&mut complete, value);
            }
        });
        for value in 1..=3 {
            push(&mut submit, value);
            let Some(reaped) = pop(&mut reap) else { return };
            assert_eq!(reaped, value);
        }
        LAST_LAP_WAS_RUN.call_once(|| ());
    });
    assert!(LAST_LAP_WAS_RUN.is_completed());
}

/// A lost wake-up shows as a deadlock. `LOOM_MAX_PREEMPTIONS` searches deeper.
#[test]
fn sleeper_is_woken_for_every_entry() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = model.preemption_bound.or(Some(3));
    model.check(|| {
        let ((mut producer, mut consumer), flag) = (queue(2), Words::<Contended>::leaked(1));
        let (ours, theirs) = (SleepFlag::new(flag.clone()), SleepFlag::new(flag));
        let doorbell = Arc::new(Notify::new());
        let their_doorbell = Arc::clone(&doorbell);
        thread::spawn(move || {
            for value in 1..=2 {
                push(&mut producer, value);
                if theirs.needs_waking() {
                    their_doorbell.notify();
                }
            }
        });
        let mut expected = 1..=2;
        while !expected.is_empty() {
            ours.raise();
            if !consumer.is_ready() {
                doorbell.wait();
            }
            ours.lower();
            while let Some(value) = pop(&mut consumer) {
                assert_eq!(Some(value), expected.next());
            }
        }
    });
}
