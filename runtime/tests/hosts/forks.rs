//! Forking, daemonising, and standard streams that are closed.

use crate::actor::{Place, echo, listen};
use crate::stage::{Actor, in_each_mode, path, shm_path, small};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::process::{Pid, WaitOptions, set_child_subreaper, waitpid};
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use verbring::blocking::SharedRing;
use verbring::*;

/// Returns `None` in the child, which ends if it hangs.
fn fork() -> Option<Pid> {
    // SAFETY: the test has no thread of its own, and the library's are what is being tested.
    let child = Pid::from_raw(unsafe { libc::fork() });
    // SAFETY: it only starts a timer.
    child.or_else(|| (unsafe { libc::alarm(100) }, None).1)
}

fn exit_after(work: impl FnOnce()) -> ! {
    let has_failed = catch_unwind(AssertUnwindSafe(work)).is_err();
    // SAFETY: it ends the process, and runs nothing of the parent's.
    unsafe { libc::_exit(has_failed.into()) }
}

#[track_caller]
fn await_success(child: Pid) {
    let status = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1;
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

#[track_caller]
fn assert_detached<T, E: Into<Error>>(result: Result<T, E>) {
    assert_eq!(result.err().map(|error| error.into().kind()), Some(ErrorKind::Detached));
}

/// One of every handle.
struct Handles {
    client: Client,
    ring: Ring,
    shared: SharedRing,
    connection: Connection,
    received: Buf,
    region: Region,
    memory: Memory,
    context: Context,
    runtime: Runtime,
    daemon: Daemon,
}

impl Handles {
    fn new(place: &Place, address: &str) -> Self {
        let client = Client::attach(place.clone().into(), small(|_| ())).unwrap();
        let (mut ring, shared) = (client.ring().unwrap(), SharedRing::new(&client).unwrap());
        let connection = shared.connect(address).unwrap();
        let received = shared.call(connection, b"", client.pool().copy(b"mine").unwrap()).unwrap();
        let fd = memfd_create("added", MemfdFlags::ALLOW_SEALING).unwrap();
        ftruncate(&fd, 4096).and_then(|()| fcntl_add_seals(&fd, SealFlags::SHRINK)).unwrap();
        let mut run = |op| ring.submit(op).map(|()| ring.wait().unwrap().result.unwrap()).unwrap();
        let exposed =
            run(Op::expose(connection, client.pool().copy(b"mine").unwrap(), Rights::ALL));
        let (Event::Exposed(region), Event::MemoryAdded(memory)) =
            (exposed, run(Op::add_memory(fd.as_fd())))
        else {
            panic!("no region, or no memory");
        };
        ring.submit(Op::receive()).unwrap();
        Self {
            received: received.body.unwrap(),
            context: Context::new(ContextConfig::default()).unwrap(),
            runtime: Runtime::start(ContextConfig::default()).unwrap(),
            daemon: Daemon::start(DaemonConfig::new(path("own"))).unwrap(),
            client,
            ring,
            shared,
            connection,
            region,
            memory,
        }
    }

    fn assert_dead(mut self) {
        let (config, moment) = (|| small(|_| ()), Duration::from_secs(1000));
        assert!(!self.client.is_attached());
        assert_detached(self.client.ring());
        assert_detached(self.client.stats());
        assert_detached(self.client.connection_info(self.connection));
        assert_detached(self.client.pool().alloc(1));
        assert_detached(self.ring.submit(Op::nop()));
        assert_detached(self.ring.wait());
        assert!(
            self.ring.arm()
                && self.ring.complete().is_none()
                && self.ring.wait_for(moment).is_none()
        );
        assert_detached(self.shared.run(Op::nop()));
        assert_detached(self.shared.call(self.connection, b"", None));
        assert_detached(SharedRing::new(&self.client));
        assert_eq!(*self.received, [0; 4]);
        self.received.fill(9);
        assert_detached(self.region.write_at(0, b"ours"));
        assert_detached(self.region.atomic(0));
        assert_detached(self.memory.write_at(0, b"ours"));
        assert_detached(self.context.attach(config()));
        assert!(
            !self.context.poll() && self.context.arm() && self.context.stats().reactors.is_empty()
        );
        self.context.run_loop();
        self.context.handle().stop_loop();
        assert_detached(self.context.shutdown(moment));
        assert_detached(self.runtime.attach(config()));
        assert_detached(self.runtime.attach_to(0, config()));
        assert_detached(self.runtime.stats());
        assert_detached(self.runtime.shutdown(moment));
        assert_detached(self.daemon.stats());
        assert_detached(self.daemon.shutdown(moment));
    }

    fn assert_alive(mut self) {
        let mut exposed = [0; 4];
        self.region.read_at(0, &mut exposed).unwrap();
        assert_eq!((&*self.received, &exposed), (&b"mine"[..], b"mine"));
        self.shared.call(self.connection, b"", None).unwrap();
        self.context.attach(small(|_| ())).unwrap();
        self.runtime.stats().unwrap();
        Daemon::stats_at(path("own")).unwrap();
    }
}

pub fn every_call_in_a_child_fails_or_does_nothing() {
    let mut server = Actor::plain("");
    let addresses = server.listen("shm://a,tcp://127.0.0.1:0").unwrap();
    in_each_mode("", |place| {
        for address in addresses.split(',') {
            let handles = Handles::new(place, address);
            let Some(child) = fork() else {
                exit_after(|| {
                    handles.assert_dead();
                    let client = Client::attach(place.clone().into(), small(|_| ())).unwrap();
                    SharedRing::new(&client).unwrap().connect(address).unwrap();
                })
            };
            await_success(child);
            handles.assert_alive();
        }
    });
}

/// The child keeps all its handles, and the parent leaves without dropping its own.
pub fn a_child_holds_no_address() {
    set_child_subreaper(Some(rustix::process::getpid())).unwrap();
    let addresses = format!("shm://a,tcp://127.0.0.1:7471,{}", shm_path("a"));
    for mode in [Mode::Thread, Mode::Embedded] {
        let ((mut held, holder), (mut told, mut teller)) =
            (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let Some(parent) = fork() else {
            exit_after(|| {
                drop(holder);
                let daemon = Daemon::start(DaemonConfig::new(path("daemon"))).unwrap();
                let mut ring = Client::attach(mode, small(|_| ())).unwrap().ring().unwrap();
                listen(&mut ring, &addresses).unwrap();
                std::mem::forget((daemon, ring));
                if fork().is_none() {
                    teller.write_all(&std::process::id().to_ne_bytes()).unwrap();
                    held.read_to_end(&mut Vec::new()).unwrap();
                }
            })
        };
        await_success(parent);
        let mut orphan = [0; 4];
        told.read_exact(&mut orphan).unwrap();
        Actor::plain("").listen(&addresses).unwrap();
        Daemon::start(DaemonConfig::new(path("daemon"))).unwrap();
        drop(holder);
        await_success(Pid::from_raw(i32::from_ne_bytes(orphan)).unwrap());
    }
}

pub fn dropping_closes_none_of_the_childs_files() {
    let mut server = Actor::plain("");
    server.listen("shm://a").unwrap();
    in_each_mode("", |place| {
        let handles = Handles::new(place, "shm://a");
        let Some(child) = fork() else {
            exit_after(|| {
                // SAFETY: as a daemon does; only the handles, which are being tested, own any of them.
                (3..256).for_each(|fd| _ = unsafe { libc::close(fd) });
                let files: Vec<_> = (3..256).map(|_| File::create(path("log")).unwrap()).collect();
                handles.context.handle().wake();
                drop(handles);
                assert!(
                    files.iter().all(|file| file.metadata().is_ok_and(|status| status.len() == 0))
                );
            })
        };
        await_success(child);
    });
}

pub fn closed_streams_lead_nowhere() {
    in_each_mode("", |place| {
        for closes_first in [true, false] {
            let Some(child) = fork() else {
                exit_after(|| {
                    // SAFETY: nothing here uses the standard streams.
                    let close = || (0..3).for_each(|fd| _ = unsafe { libc::close(fd) });
                    closes_first.then(close);
                    let client = Client::attach(place.clone().into(), small(|_| ())).unwrap();
                    (!closes_first).then(close);
                    let (mut ring, shared) =
                        (client.ring().unwrap(), SharedRing::new(&client).unwrap());
                    let name = format!("shm://{},tcp://127.0.0.1:0", std::process::id());
                    let addresses = listen(&mut ring, &name).unwrap();
                    assert!(ring.as_fd().as_raw_fd() > 2);
                    std::thread::spawn(move || echo(&mut ring));
                    addresses.split(',').for_each(|address| _ = shared.connect(address).unwrap());
                    for fd in 0..3 {
                        let target = fs::read_link(format!("/proc/self/fd/{fd}"));
                        assert!(target.is_err() || target.unwrap().as_os_str() == "/dev/null");
                    }
                })
            };
            await_success(child);
        }
    });
}
