//! Entries survive the queue, whatever is in them.

use crate::layout::queue::ENTRY_WORDS;
use crate::layout::{Consumer, Cqe, Extent, Header, Kind, Opcode, Producer, Sqe};
use crate::memory::Words;
use crate::testing::seeded;
use crate::wire::{LONGEST_HEADER, MAX_HEADER};
use proptest::collection::vec;
use proptest::prelude::*;
use std::sync::atomic::AtomicU64;

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn every_bit_of_a_submission_has_a_field(mut fields: [u64; 8]) {
        fields[0] = fields[0] & !0xff_ffff | (Opcode::Flush as u64) << 16;
        prop_assert_eq!(Sqe::decode(&fields).encode(), fields);
    }

    #[test]
    fn any_words_decode_to_a_report_that_encodes_to_itself(fields: [u64; 8]) {
        let report = Cqe::decode(&fields);
        prop_assert_eq!(Cqe::decode(&report.encode()), report);
        prop_assert_eq!(&report.encode()[1..], &fields[1..]);
        let is_known = Kind::from_number((fields[0] >> 16) as u8).is_some();
        prop_assert!(is_known || report.kind == Kind::Failed);
    }

    #[test]
    fn extent_keeps_its_parts_apart(memory: u8, offset in 0..1_usize << 56, len: u32) {
        let extent = Extent::new(memory, offset, len as usize);
        prop_assert_eq!((extent.memory(), extent.offset(), extent.len), (memory, offset, len));
    }

    #[test]
    fn header_takes_what_fits_and_nothing_longer(bytes in vec(any::<u8>(), 0..300)) {
        let header = Header::new(&bytes);
        prop_assert_eq!(header.as_deref(), (bytes.len() <= LONGEST_HEADER).then_some(&bytes[..]));
    }

    #[test]
    fn queue_gives_back_what_went_in(
        capacity in 1..5_usize,
        entries in vec((any::<[u64; 8]>(), vec(any::<u8>(), 0..=MAX_HEADER)), 0..20),
    ) {
        let words = Words::<AtomicU64>::leaked(capacity * ENTRY_WORDS);
        let (mut producer, mut consumer) = (Producer::new(words.clone()), Consumer::new(words));
        for batch in entries.chunks(capacity) {
            for (fields, header) in batch {
                producer.push(Sqe::decode(fields).encode(), &Header::new(header).unwrap());
            }
            for (fields, header) in batch {
                let (found, mut found_header) = (consumer.peek().unwrap(), Header::default());
                consumer.advance(&found, &mut found_header);
                prop_assert_eq!(Sqe::decode(&found), Sqe::decode(fields));
                prop_assert_eq!(&*found_header, &header[..]);
            }
            prop_assert!(!consumer.is_ready() && consumer.peek().is_none());
        }
    }
}
