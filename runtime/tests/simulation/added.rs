//! What the NIC does with each kind of memory that an application adds.

use crate::on;
use crate::support::{Bytes, Expect, KIB, MIB, Side, anonymous, file_on_disk, mapped};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use std::os::fd::{AsFd, OwnedFd};
use verbring::sim::Profile;
use verbring::{Memory, Op};

const LEN: usize = 400 * KIB;

/// Who moved a body.
#[derive(Debug, PartialEq)]
enum By {
    /// The receiver's NIC.
    Read,
    /// The sender's NIC, from where it lay.
    Gather,
    Copy,
}

/// Echoes the start of `memory` into its second half, and returns how the request and the reply moved.
fn echo(a: &Side<'_>, b: &Side<'_>, memory: &Memory) -> [By; 2] {
    let (bytes, mut found) = (Bytes::new(LEN, 1), vec![0; LEN]);
    memory.write_at(0, &bytes.to_vec()).unwrap();
    let call = a.submit(a.call().body(memory.slice(0, LEN).unwrap()).placing());
    let request = b.receive().carrying(bytes);
    let reply = b.submit(Op::reply(request.request()).body(request.body));
    a.run(Op::place(a.next(call).offer(), memory.slice(MIB / 2, LEN).unwrap())).reply(LEN);
    a.finish(call).reply(LEN);
    b.finish(reply).done();
    memory.read_at(MIB / 2, &mut found).unwrap();
    bytes.check(&found);
    [(a, b), (b, a)].map(|(sender, receiver)| {
        let direct = receiver.connection_stats(receiver.connection).traffic.direct_bytes;
        match (direct as usize, sender.activity().gathered_bytes as usize) {
            (LEN, 0) => By::Read,
            (0, LEN) => By::Gather,
            (0, 0) => By::Copy,
            mixed => panic!("{mixed:?}"),
        }
    })
}

/// The simulated NIC takes a sealed memfd for one.
fn dmabuf() -> OwnedFd {
    let memfd = memfd_create("dmabuf", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&memfd, MIB as u64).unwrap();
    fcntl_add_seals(&memfd, SealFlags::SHRINK).unwrap();
    memfd
}

#[test]
fn anonymous_memory_moves_with_no_copy() {
    on(Profile::Mlx5, |net| {
        let (a, b) = net.pair();
        let memory = a.add(Op::add_mapping(anonymous(Bytes::new(MIB, 0))));
        assert_eq!(echo(&a, &b, &memory), [By::Read, By::Read]);
        let registered = a.objects().registered_bytes;
        a.run(Op::remove_memory(&memory)).done();
        assert_eq!(a.objects().registered_bytes, registered - MIB as u64);
    });
}

#[test]
fn the_nic_never_has_the_pages_of_a_file_on_a_disk() {
    on(Profile::Mlx5, |net| {
        let ((a, b), file) = (net.pair(), file_on_disk(Bytes::new(MIB, 0)));
        assert_eq!(echo(&a, &b, &a.add_file(&file)), [By::Copy, By::Gather]);
        let (before, unlinked) = (a.objects().registrations, file.into_file());
        a.add_file(&unlinked);
        a.add(Op::add_mapping(mapped(&unlinked)));
        assert_eq!(a.objects().registrations, before);
    });
}

#[test]
fn a_dmabuf_is_registered_where_the_device_takes_one() {
    for (profile, expected) in
        [(Profile::Mlx5, [By::Gather, By::Read]), (Profile::Hns, [By::Copy, By::Gather])]
    {
        on(profile, |net| {
            let (a, b) = net.pair();
            let (before, memory) =
                (a.objects().registrations, a.add(Op::add_dmabuf(dmabuf().as_fd())));
            assert_eq!(a.objects().registrations - before, usize::from(profile == Profile::Mlx5));
            assert_eq!(echo(&a, &b, &memory), expected);
            a.run(Op::remove_memory(&memory)).done();
            assert_eq!(a.objects().registrations, before);
        });
    }
}
