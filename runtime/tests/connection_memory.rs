//! What each connection adds to a server's memory, measured on the simulated NIC with an SRQ.
//! It is a program of its own, since it counts the whole process's heap and mappings.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use verbring::sim::{Profile, World};
use verbring::{Config, Event, Op};

/// `Relaxed`: one thread allocates and reads.
static HEAP: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes of all memfds that are mapped: pools, rings and link buffers.
fn shared_memory() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let size = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16).unwrap());
        let start = ends.next().unwrap();
        ends.next().unwrap() - start
    };
    maps.lines().filter(|line| line.contains("/memfd:")).map(size).sum()
}

/// Shared memory and heap for one side, with that many connections allowed and open. The heap
/// includes the simulator's own record of them.
fn memory_with(connections: usize) -> [usize; 2] {
    let before = [shared_memory(), HEAP.load(Relaxed)];
    let mut config = Config::default();
    (config.max_message, config.send_bytes, config.receive_bytes) = (1 << 16, 1 << 20, 1 << 20);
    config.max_connections = connections;
    let mut world = World::new(1);
    let hosts = [0, 1].map(|_| world.add_host(Profile::Mlx5).unwrap());
    let clients = hosts.map(|host| world.attach(host, config.clone()).unwrap());
    let [mut client, mut server] = clients.map(|client| client.ring().unwrap());
    let address = format!("rdma://{}:7000", hosts[1]);
    server.submit(Op::listen(&address)).unwrap();
    world.wait(&mut server).result.unwrap();
    for _ in 0..connections {
        client.submit(Op::connect(&address)).unwrap();
        let incoming = world.wait(&mut server).connection;
        server.submit(Op::accept(incoming)).unwrap();
        assert!(matches!(world.wait(&mut server).result, Ok(Event::Connected)));
        assert!(matches!(world.wait(&mut client).result, Ok(Event::Connected)));
        assert!(server.client().connection_info(incoming).unwrap().shared_receive_queue);
    }
    [(shared_memory() - before[0]) / 2, (HEAP.load(Relaxed) - before[1]) / 2]
}

#[test]
fn a_connection_adds_at_most_45_kib_with_the_simulators_own_share() {
    let (few, many) = (memory_with(100), memory_with(1000));
    let [shared, heap] = [0, 1].map(|kind| (many[kind] - few[kind]) / 900);
    println!("each connection adds {} bytes: {shared} shared and {heap} of heap", shared + heap);
    assert!(shared > 0 && heap > 0 && shared + heap <= 45 << 10);
}
