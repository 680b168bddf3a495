//! The shared layout, written out. A client and a daemon of different releases both rely on it, so
//! a change here needs a new layout version.

use crate::config::Config;
use crate::error::{ErrorKind, Reason};
use crate::layout::{
    Cqe, Extent, Geometry, Header, Kind, LOCAL_CONNECTION, Opcode, Producer, Record, Release,
    Segment, Sqe, cqe_flags, rights, sqe_flags,
};
use crate::memory::{Mapping, Placement, Span};

/// A segment with default settings, and a second view of it.
struct Watched {
    segment: Segment,
    view: Mapping,
}

impl Watched {
    fn new() -> Self {
        let geometry = Geometry::new(&Config::default());
        let place = Placement { huge_pages: false, numa_node: None };
        let (mapping, fd) = Mapping::create("golden", geometry.control_len(), place).unwrap();
        Mapping::seal(std::os::fd::AsFd::as_fd(&fd), false).unwrap();
        let view = Mapping::open(&fd, usize::MAX, true).unwrap();
        Self { segment: Segment::format(mapping, geometry), view }
    }

    /// The offset and value of each word that is set; it clears them.
    fn take(&self) -> Vec<(usize, u64)> {
        // SAFETY: the span is dropped before the mapping.
        let span = unsafe { self.view.span(Span::PRIVATE) };
        let words = (0..span.len()).step_by(8).map(|offset| (offset, span.load::<u64>(offset)));
        let set: Vec<_> = words.filter(|&(_, word)| word != 0).collect();
        set.iter().for_each(|&(offset, _)| span.store(offset, &0_u64));
        set
    }
}

#[test]
fn pool_and_segment() {
    let watched = Watched::new();
    let (segment, geometry) = (&watched.segment, watched.segment.geometry);
    assert_eq!((geometry.small_start(), geometry.receive_start()), (64 << 20, 80 << 20));
    let signature =
        [(0, u64::from_le_bytes(*b"verbring")), (8, 2), (16, 16_032_768), (24, 192 << 20)];
    assert_eq!(watched.take(), signature);

    segment.set_stopped();
    segment.set_pool_shared();
    segment.release_hint().assign(0);
    for ring in [0, 1].map(|ring| segment.ring(ring)) {
        ring.hint.assign(0);
        ring.application_sleeps.raise();
        Producer::new(ring.submissions).push([0; 8], &Header::default());
        Producer::new(ring.completions).push([0; 8], &Header::default());
    }
    let offsets: Vec<_> = watched.take().into_iter().map(|(offset, _)| offset).collect();
    assert_eq!(
        offsets,
        [128, 136, 256, 4096, 4224, 4352, 589_184, 1_790_592, 1_790_720, 1_790_848, 2_375_680]
    );

    let releases = segment.release_writer();
    releases.push(Release::Buffer(0x4001));
    releases.push(Release::Region(7));
    releases.push(Release::Granted { ring: 1, slot: 2, ticket: 3, has_passed: false });
    assert_eq!(
        watched.take(),
        [(14_296_064, 0x4001), (14_296_072, 1 << 63 | 7), (14_296_080, 0x4001_0002_0000_0003)]
    );
}

#[test]
fn info_table() {
    let watched = Watched::new();
    let (info_table, _) = (watched.segment.info_table(), watched.take());
    info_table.post(0x7_0001, 3, Record::Listener("shm://a".into()));
    info_table.set_session(0x7_0001, 9);
    info_table.mark_cancelled(9, 5);
    let text = br#"{"listener":"shm://a"}"#.chunks(8);
    let text =
        text.map(|bytes| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
    let head = (15_346_688..).step_by(8).zip([9, 0x7_0001, 3 << 32 | 22]);
    let record = head.chain((15_346_720..).step_by(8).zip(text));
    let mark = (16_013_640, 0x6a99_b4b1_f77d_d0fd);
    assert_eq!(watched.take(), record.chain([mark]).collect::<Vec<_>>());
}

#[test]
fn submission() {
    let (watched, body) = (Watched::new(), Extent::new(0x50, 0x51, 0x60));
    let entry = Sqe {
        opcode: crate::layout::Opcode::Cancel,
        flags: 0x12,
        slot: 0x1413,
        level: 5,
        user_data: 0x20,
        connection: 0x30,
        timeout: 0x40,
        body,
        destination_len: 0x61,
        operand: 0x70,
        argument: 0x80,
    };
    watched.take();
    let header = Header::new(b"\x01\x02\x03\x04\x05\x06\x07\x08\x09").unwrap();
    Producer::new(watched.segment.ring(0).submissions).push(entry.encode(), &header);
    let (first, place, lengths) = (0x5_1413_1211_0901, 0x50 << 56 | 0x51, 0x61_0000_0060);
    let words = [first, 0x20, 0x30, 0x40, place, lengths, 0x70, 0x80, 0x0807_0605_0403_0201, 9];
    assert_eq!(watched.take(), (4352..).step_by(8).zip(words).collect::<Vec<_>>());
}

#[test]
fn report() {
    let report = Cqe {
        kind: Kind::Reply,
        flags: 0x12,
        slot: 0x1413,
        error: 0x15,
        detail: 0x16,
        user_data: 0x20,
        connection: 0x30,
        value: 0x40,
        page: 0x50,
        len: 0x51,
        session: 0x60,
        times: [0x70, 0x80],
    };
    let words = [0x1615_1413_1202_0000, 0x20, 0x30, 0x40, 0x51_0000_0050, 0x60, 0x70, 0x80];
    assert_eq!(report.encode(), words);
}

/// Later releases may add to each list.
#[track_caller]
fn assert_numbered_from_one<T: std::fmt::Debug>(name_of: fn(u8) -> Option<T>, names: &str) {
    for (number, name) in (1..).zip(names.split_whitespace()) {
        assert_eq!(format!("{:?}", name_of(number).unwrap()), name, "number {number}");
    }
}

#[test]
fn numbers() {
    assert_numbered_from_one(
        Opcode::from_number,
        "Nop Call Reply Send Read Write CompareSwap FetchAdd Expose Revoke Receive Listen Accept
         Reject Connect Close Cancel CancelAllOn Abandon AddMemory RemoveMemory Shutdown
         Reaped Fail Refuse Alloc Timer Place Decline DropOffer Flush",
    );
    assert_eq!([Opcode::Sleep, Opcode::Cancels, Opcode::Wakeups].map(|it| it as u8), [36, 37, 38]);
    assert_eq!(sqe_flags::EVERY_FAILURE, 64);
    assert_numbered_from_one(
        crate::excess::Measure::from_number,
        "Body Destination Range Connections Regions Listeners Header",
    );
    assert_numbered_from_one(
        Kind::from_number,
        "Done Reply Request Message Value Listening Incoming Connected Disconnected Exposed Failed
         Released",
    );
    assert_numbered_from_one(
        |code| Some(ErrorKind::from_code(code)),
        "InvalidInput TooLarge Exhausted RingFull TimedOut Cancelled Refused Rejected Unreachable
         AddressInUse Unavailable PermissionDenied UnknownConnection Closed PeerLost Protocol
         VersionMismatch LimitReached UnknownRegion OutOfRange AccessDenied NoQuorum Detached
         System",
    );
    assert_numbered_from_one(
        Reason::from_number,
        "ReplyFailed Declined NoRoomForReply Draining ReceiveDropped",
    );
    use cqe_flags::{BODY, EXPLAINED, HELD, LONG_HEADER, MORE, OUTCOME_UNKNOWN};
    use sqe_flags::{BODY_LIST, DESTINATION_LIST, GROUP, RECEIPT, RECONNECT, TIMED};
    assert_eq!(
        [BODY_LIST, DESTINATION_LIST, RECEIPT, RECONNECT, GROUP, TIMED],
        [1, 2, 4, 8, 16, 32]
    );
    assert_eq!([MORE, HELD, OUTCOME_UNKNOWN, BODY, EXPLAINED, LONG_HEADER], [1, 2, 4, 8, 16, 32]);
    assert_eq!(Kind::Offer as u8, 16);
    assert_eq!([rights::READ, rights::WRITE, rights::ATOMIC], [1, 2, 4]);
    assert_eq!(LOCAL_CONNECTION, u64::MAX);
}
