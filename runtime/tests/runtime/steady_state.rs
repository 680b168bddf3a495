//! The data path allocates nothing and sets nothing up, and under `Idle::Busy` never leaves user
//! space.

use crate::echo::{BLOCKING, Echo, config};
use crate::process::{allocations, page_faults};
use crate::support::{Expect, KIB, Link, MAX_MESSAGE, PATIENCE};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use verbring::{
    Buffers, Bulk, ContextConfig, ErrorKind, Idle, Mode, Op, Part, Region, Rights, Runtime,
};

tests! {
    nothing_is_allocated_from_the_first_request_on,
    first_request_faults_no_buffer_in,
    busy_shm_makes_no_system_call,
    watch_on_system_calls_catches_one,
}

/// Every kind of data-path operation, small and large, and the ways that they fail.
struct Workload {
    echo: Echo,
    region: Region,
    list: Vec<Part>,
}

impl Workload {
    fn new(mut echo: Echo) -> Self {
        let buf = echo.server.pool().alloc(64 * KIB).unwrap();
        let region = echo.on_server(Op::expose(echo.accepted, buf, Rights::ALL)).exposed();
        // The peer knows of the region by the time that it has a later frame.
        echo.call(0);
        Self { echo, region, list: Vec::with_capacity(2) }
    }

    fn round(&mut self) {
        let Self { echo, region, list } = self;
        let (pool, connection, handle) =
            (echo.client.pool().clone(), echo.connection, region.handle());
        echo.on_client(Op::nop().record_timing()).done();
        echo.on_client(Op::fetch_add(connection, handle, 0, 1)).value();
        for len in [64, 40 * KIB] {
            let buf = || pool.alloc(len).unwrap();
            echo.call(len);
            echo.on_client(Op::write(connection, handle, 0, buf())).done();
            echo.on_client(Op::read(connection, handle, 0, buf())).done();

            list.extend([Part::from(buf()), buf().share().into()]);
            let send = Op::send(connection).body(std::mem::take(list)).receipt().timeout(PATIENCE);
            let Buffers::List(sent) = echo.on_client(send).done().sent else { panic!("no list") };
            *list = sent;
            list.clear();
            echo.at_server().message();

            echo.client.submit(Op::fan_out(&[connection], 1).body(buf())).unwrap();
            let request = echo.at_server().request();
            echo.on_server(Op::reply(request)).done();
            assert!(echo.at_client().more && !echo.at_client().more);

            echo.client.submit(Op::call(connection).destination(buf()).user_data(1)).unwrap();
            echo.at_server().request();
            let cancelled = echo.on_client(Op::cancel(1));
            assert_eq!(cancelled.result.unwrap_err().kind(), ErrorKind::Cancelled);
            assert_eq!(echo.at_client().value(), 1);

            let outside = echo.on_client(Op::read(connection, handle, 1 << 20, buf()));
            assert_eq!(outside.result.unwrap_err().kind(), ErrorKind::OutOfRange);
        }
    }
}

fn each_path(mut test: impl FnMut(Echo, String)) {
    for mode in [Mode::Embedded, Mode::Thread] {
        for (link, bulk) in
            [(Link::Shm, Bulk::Auto), (Link::Shm, Bulk::Fragments), (Link::Tcp, Bulk::Auto)]
        {
            let mut config = config();
            config.bulk = bulk;
            test(Echo::attach(link, &mode, &config), format!("{link:?}, {bulk:?}, {mode:?}"));
        }
    }
}

fn nothing_is_allocated_from_the_first_request_on() {
    let check = |echo, path: String| {
        let mut workload = Workload::new(echo);
        await_idle_control_threads();
        let before = allocations();
        (0..100).for_each(|_| workload.round());
        assert_eq!(allocations() - before, 0, "allocations over {path}");
    };
    each_path(check);
    let mut config = config();
    config.path_timeout = PATIENCE;
    check(Echo::attach(Link::Tcp, &Mode::Embedded, &config).with_paths(), "two paths".into());
}

fn first_request_faults_no_buffer_in() {
    // The program's own code is paged in by the first pass.
    each_path(|mut echo, _| echo.call(MAX_MESSAGE));
    each_path(|mut echo, path| {
        let before = page_faults();
        echo.call(MAX_MESSAGE);
        // The call passes through 600 pages of the pools; a new thread's stack may grow by a few.
        let faults = page_faults() - before;
        assert!(faults <= 12, "{faults} page faults over {path}");
    });
}

const WATCHED: &str = "VERBRING_TEST_WATCHED";

fn watched(what: &str) -> ExitStatus {
    Command::new(std::env::current_exe().unwrap()).env(WATCHED, what).status().unwrap()
}

fn busy_shm_makes_no_system_call() {
    for what in ["embedded", "thread"] {
        let status = watched(what);
        assert!(
            status.success(),
            "{what}: {status}; `strace -f` with {WATCHED}={what} names the call"
        );
    }
}

fn watch_on_system_calls_catches_one() {
    assert_eq!(watched("tcp").signal(), Some(libc::SIGSYS));
}

/// In a child, runs the workload with system calls forbidden to every thread, and exits.
pub fn be_watched_if_asked() {
    let Ok(what) = std::env::var(WATCHED) else { return };
    let (mut config, mut context) = (config(), ContextConfig::default());
    (config.idle, context.idle) = (Idle::Busy, Idle::Busy);
    let runtime;
    let echo = match &*what {
        "embedded" => Echo::attach(Link::Shm, &Mode::Embedded, &config),
        "tcp" => Echo::attach(Link::Tcp, &Mode::Embedded, &config),
        _ => {
            // One reactor for both, so that two cores are enough.
            runtime = Runtime::start(context).unwrap();
            let attach = || runtime.attach(config.clone()).unwrap();
            Echo::new(Link::Shm, &attach(), &attach(), BLOCKING)
        }
    };
    let mut workload = Workload::new(echo);
    await_idle_control_threads();
    workload.round();
    forbid_system_calls();
    (0..50).for_each(|_| workload.round());
    // SAFETY: it ends the process, without the system calls that dropping things would make.
    unsafe { libc::_exit(0) }
}

/// They may still be tidying up after the connect, which is no part of the data path.
fn await_idle_control_threads() {
    let is_at_work = |task: std::io::Result<std::fs::DirEntry>| {
        let stat = std::fs::read_to_string(task.unwrap().path().join("stat")).unwrap_or_default();
        stat.contains("(verbring-ctl) ") && !stat.contains(") S ")
    };
    while std::fs::read_dir("/proc/self/task").unwrap().any(is_at_work) {
        std::thread::yield_now();
    }
}

fn forbid_system_calls() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_exit_group as u32, 2),
        // The C library reads the clock in user space, on hosts whose clock source allows it.
        step(BPF_JMP | BPF_JEQ, libc::SYS_clock_gettime as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
    rustix::thread::set_no_new_privs(true).unwrap();
    let (mode, all_threads) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel only reads the program, which outlives the call.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, mode, all_threads, &program) };
    assert_eq!(result, 0, "this kernel has no seccomp filters");
}
