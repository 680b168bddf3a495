//! The table: what is compared with what, and what it must reach. Neighbouring rows that share a
//! subject share its runs.

use crate::credentials::Credentials;
use crate::figures::Metric::{self, *};
use crate::peers::Ucx;
use crate::shaped::{FAST, SLOW};
use crate::storage::Kind::{Read, Small, Write};
use crate::storage::Load;
use crate::subject::Subject;
use Target::{AtLeast, AtMost};

const BLOCK: usize = 4096;

/// A bound on ours over the peer's, or on ours alone where there is no peer.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

pub struct Side {
    pub subject: Subject,
    pub metric: Metric,
}

pub struct Row {
    pub name: String,
    pub case: String,
    pub ours: Side,
    pub peer: Option<(&'static str, Side)>,
    pub target: Target,
}

impl Row {
    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.peer.iter().map(|(_, side)| side).chain([&self.ours]).map(|side| &side.subject)
    }

    pub fn shares_a_subject(&self, other: &Self) -> bool {
        self.subjects().any(|subject| other.subjects().any(|theirs| subject == theirs))
    }

    /// Whether it runs on Soft-RoCE in a guest.
    pub fn is_emulated(&self) -> bool {
        self.name.starts_with("verbs")
    }
}

/// One of our figures, to be held against any number of others.
struct Ours {
    name: String,
    case: String,
    subject: Subject,
    metric: Metric,
}

fn ours(name: &str, case: &str, subject: Subject, metric: Metric) -> Ours {
    Ours { name: name.to_owned(), case: case.to_owned(), subject, metric }
}

/// A suffix for the row's name, a name for people, and what runs.
type Peer = (&'static str, &'static str, Subject);

impl Ours {
    fn alone(&self, target: Target) -> Row {
        let ours = Side { subject: self.subject.clone(), metric: self.metric };
        Row { name: self.name.clone(), case: self.case.clone(), ours, peer: None, target }
    }

    fn against(&self, peer: Peer, target: Target) -> Row {
        self.against_its(self.metric, peer, target)
    }

    fn against_its(&self, metric: Metric, (suffix, peer, subject): Peer, target: Target) -> Row {
        let (name, peer) =
            (format!("{}-{suffix}", self.name), Some((peer, Side { subject, metric })));
        Row { name, peer, ..self.alone(target) }
    }
}

fn busy(mode: &str, options: &str) -> Subject {
    Subject::Bench(format!("--mode {mode} --idle busy {options}"))
}

/// For peers that do not touch their payloads either.
fn untouched(transport: &str, options: &str) -> Subject {
    busy("embedded", &format!("--untouched --transport {transport} {options}"))
}

fn storage(load: Load, options: &str) -> Subject {
    Subject::Bench(format!("{} {options}", load.bench_options()))
}

fn probe(arguments: &str) -> Subject {
    Subject::Own(format!("probe {arguments}"))
}

fn limit(suffix: &'static str, name: &'static str, arguments: &str) -> Peer {
    (suffix, name, Subject::Own(format!("limit {arguments}")))
}

fn bare_ring(depth: u8) -> Peer {
    limit("ring", "a bare ring", &format!("ring {depth}"))
}

fn sqpoll(depth: u8) -> Peer {
    limit("sqpoll", "io_uring SQPOLL", &format!("sqpoll {depth}"))
}

fn ucx(transports: &'static str, options: &'static str, per_second: f64) -> Peer {
    let device = if transports.contains("verbs") { "rxe0:1" } else { "lo" };
    ("ucx", "UCX", Subject::Ucx(Ucx { transports, device, options, per_second }))
}

/// A round trip at depth 1 may be `bound` times UCX's; a rate at a greater depth must be.
fn against_ucx(group: &str, load: Load, bound: f64) -> Row {
    let (figure, metric, target) = match load.depth {
        1 => ("round trip", P50, AtMost(bound)),
        _ => ("rate", Rate, AtLeast(bound)),
    };
    let (name, case) = (format!("{group}-{}", load.name()), format!("{load}: {figure}"));
    let peer = ("ucx", "UCX", Subject::UcxLoad(load));
    ours(&name, &case, storage(load, "--idle busy"), metric).against(peer, target)
}

fn storage_loads() -> Vec<Row> {
    let loads = [
        (Load::shm(Small, 1, 1), 1.0),
        (Load::shm(Small, 1, 32), 0.9),
        (Load::shm(Write(BLOCK), 1, 1), 1.4),
        (Load::shm(Read(BLOCK), 1, 1), 1.4),
        (Load::shm(Write(BLOCK), 1, 32), 0.85),
        (Load::shm(Write(BLOCK), 16, 1), 1.5),
        (Load::shm(Write(BLOCK), 64, 1), 1.5),
        (Load::shm(Write(BLOCK), 256, 32), 0.75),
        (Load::shm(Small, 1000, 1), 2.0),
        (Load { link: "tcp", ..Load::shm(Write(BLOCK), 64, 1) }, 1.1),
    ];
    loads.map(|(load, bound)| against_ucx("load", load, bound)).into()
}

/// Other sizes, counts and orders, to show a cliff. Each has the target of the nearest load.
fn nearby_loads() -> Vec<Row> {
    let sizes = [512, 2 << 10, 8 << 10, 12 << 10, 16 << 10];
    let alone = sizes.map(|size| (Load::shm(Write(size), 1, 1), 1.4));
    let many = sizes.map(|size| (Load::shm(Write(size), 64, 1), 1.5));
    let others = [
        (Load::shm(Read(BLOCK), 64, 1), 1.5),
        (Load::shm(Write(BLOCK), 4, 1), 1.5),
        (Load::shm(Write(BLOCK), 256, 1), 1.5),
        (Load::shm(Write(BLOCK), 16, 8), 0.75),
        (Load { is_random: true, ..Load::shm(Write(BLOCK), 64, 1) }, 1.5),
    ];
    let deep = [
        (Load::shm(Read(BLOCK), 1, 32), 0.85),
        (Load::shm(Read(BLOCK), 16, 8), 0.75),
        (Load::shm(Write(512), 1, 32), 0.85),
        (Load::shm(Write(BLOCK), 4, 32), 0.75),
        (Load::shm(Write(BLOCK), 64, 256), 0.75),
    ];
    let loads = [alone, many, others, deep].into_iter().flatten();
    loads.map(|(load, bound)| against_ucx("near", load, bound)).collect()
}

/// Blocks that go by rendezvous, and tcp's neighbours of its one load.
fn larger_loads() -> Vec<Row> {
    let tcp =
        |kind, connections, depth| Load { link: "tcp", ..Load::shm(kind, connections, depth) };
    let loads = [
        (Load::shm(Write(64 << 10), 16, 16), 1.0),
        (Load::shm(Read(1 << 20), 16, 8), 1.0),
        (Load::shm(Write(4 << 20), 1, 1), 1.0),
        (tcp(Write(8 << 10), 64, 1), 1.1),
        (tcp(Write(16 << 10), 64, 1), 1.1),
        (tcp(Read(16 << 10), 64, 1), 1.1),
        (tcp(Write(16 << 10), 1, 32), 0.85),
        (tcp(Write(64 << 10), 1, 1), 1.0),
        (tcp(Read(1 << 20), 16, 8), 1.0),
    ];
    loads.map(|(load, bound)| against_ucx("block", load, bound)).into()
}

/// With more calls in flight than there are credits: whether the rate holds, and none is starved.
fn overloads() -> Vec<Row> {
    let rows = [Small, Write(BLOCK), Read(BLOCK)].map(|kind| {
        let [deep, usual] = [4096, 32].map(|depth| Load::shm(kind, 64, depth));
        let row = |figure, metric| {
            let (name, case) = (format!("overload-{}", deep.name()), format!("{deep}: {figure}"));
            ours(&name, &case, storage(deep, "--idle busy"), metric)
        };
        let [shallow, median] = [usual, deep].map(|load| storage(load, "--idle busy"));
        [
            row("rate", Rate).against(("q32", "depth 32", shallow), Target::None),
            row("p99", P99).against_its(P50, ("median", "its median", median), Target::None),
        ]
    });
    rows.into_iter().flatten().collect()
}

/// What it costs not to spin for ever.
fn idle_policies() -> Vec<Row> {
    let [one, many] = [1, 64].map(|connections| Load::shm(Write(BLOCK), connections, 1));
    let delayed =
        [("50us", "50 µs"), ("500us", "500 µs"), ("2ms", "2 ms")].map(|(delay, shown)| {
            let under = |idle| storage(one, &format!("--delay {delay} --idle {idle}"));
            let case = format!("{one}, answered after {shown}, default idle policy: round trip");
            ours(&format!("delay-{delay}"), &case, under("adaptive"), P50)
                .against(("busy", "`--idle busy`", under("busy")), AtMost(1.1))
        });
    let case = format!("{many}, `--idle sleep`: round trip");
    let sleeping = ours("sleep-c64", &case, storage(many, "--idle sleep"), P50)
        .against(("one", "one connection", storage(one, "--idle sleep")), AtMost(2.0));
    delayed.into_iter().chain([sleeping]).collect()
}

fn nops() -> Vec<Row> {
    let [thread, daemon] = ["thread", "daemon"].map(|mode| {
        ours(
            &format!("nop-{mode}"),
            &format!("nop, {mode}: round trip"),
            busy(mode, "--op nop"),
            P50,
        )
    });
    let [deep_thread, deep_daemon] = ["thread", "daemon"].map(|mode| {
        let case = format!("nop, {mode}, depth 64: rate");
        ours(&format!("nop-rate-{mode}"), &case, busy(mode, "--op nop -q 64"), Rate)
    });
    let through_thread = || ("nop", "nop, thread", thread.subject.clone());
    let case = "shm call, 64 B, through a pinned reactor that also runs the server: round trip";
    let colocated = ours("colocated", case, probe("colocated"), P50);
    let in_turn = |mode, what: &str| {
        let through = |count| busy(mode, &format!("--op nop --{what} {count}"));
        let case = format!("nop, {mode}, through 64 {what} in turn: round trip");
        ours(&format!("nop-{what}-64"), &case, through(64), P50)
            .against(("one", "through one", through(1)), AtMost(2.0))
    };
    vec![
        colocated.against(through_thread(), AtMost(2.0)),
        thread.against(sqpoll(1), AtMost(0.8)),
        thread.against(bare_ring(1), AtMost(1.5)),
        daemon.against(bare_ring(1), AtMost(1.5)),
        daemon.against(sqpoll(1), AtMost(0.8)),
        daemon.against(through_thread(), AtMost(1.1)),
        deep_thread.against(bare_ring(64), Target::None),
        deep_thread.against(sqpoll(64), AtLeast(1.5)),
        deep_daemon.against(sqpoll(64), AtLeast(1.5)),
        in_turn("thread", "rings"),
        in_turn("daemon", "clients"),
    ]
}

fn shm() -> Vec<Row> {
    let call = ours("shm-call-64", "shm call, 64 B: round trip", untouched("shm", "-s 64"), P50);
    let case = "shm one-way, 64 B, depth 64: rate";
    let rate = ours("shm-send-64", case, untouched("shm", "--op send -s 64 -q 64"), Rate);
    let case = "shm one-way, 4 MiB, into a buffer that the receiver owns: bandwidth";
    let bulk = ours("shm-send-4m", case, untouched("shm", "--op send -s 4M -q 2"), Bandwidth);
    let case = "shm call, 64 B, thread mode on both sides (four threads on two cores): round trip";
    let crowded =
        ours("shm-threads", case, Subject::Bench("--untouched --mode thread -s 64".into()), P50);
    let again = ("itself", "itself", Subject::Again(call.subject.clone().into()));
    let control = ours("control", "control: shm call, 64 B: round trip", call.subject.clone(), P50);
    vec![
        call.against(bare_ring(1), Target::None),
        control.against(again, Target::None),
        rate.against(ucx("sm", "-t ucp_am_bw -s 64 -O 64", 8e6), AtLeast(1.5)),
        bulk.against(ucx("sm", "-t ucp_am_bw -s 4194304", 2000.0), AtLeast(1.5)),
        bulk.against(limit("memcpy", "memcpy", "memcpy"), Target::None),
        crowded.against(limit("socket", "a blocking socket", "blocking-socket"), AtMost(1.0)),
    ]
}

fn tcp() -> Vec<Row> {
    let call = ours("tcp-call-64", "tcp call, 64 B: round trip", untouched("tcp", "-s 64"), P50);
    let case = "tcp one-way, 64 B, depth 64: rate";
    let rate = ours("tcp-send-64", case, untouched("tcp", "--op send -s 64 -q 64"), Rate);
    let case = "tcp one-way, 4 MiB: bandwidth";
    let bulk = ours("tcp-send-4m", case, untouched("tcp", "--op send -s 4M -q 2"), Bandwidth);
    vec![
        call.against(ucx("tcp", "-t ucp_am_lat -s 64", 7e4), AtMost(1.05)),
        call.against(limit("socket", "a raw socket", "raw-socket"), Target::None),
        rate.against(ucx("tcp", "-t ucp_am_bw -s 64 -O 64", 1.5e5), AtLeast(5.0)),
        bulk.against(ucx("tcp", "-t ucp_am_bw -s 4194304", 300.0), AtLeast(2.0)),
    ]
}

/// The heap against the pool, and against copying to and from the pool by hand.
fn own_memory(link: &str) -> Vec<Row> {
    let call =
        |options: &str| busy("embedded", &format!("--transport {link} -s 4M -q 2 {options}"));
    let case = format!("{link} call, 4 MiB, from the heap into a placed destination: rate");
    let heap = ours(&format!("heap-{link}"), &case, call("--body heap --place"), Rate);
    // An shm peer can read the pool, and so the heap takes one copy more.
    let of_pool = if link == "shm" { Target::None } else { AtLeast(0.8) };
    vec![
        heap.against(("pool", "the pool", call("")), of_pool),
        heap.against(("copied", "copying by hand", call("--body copied")), AtLeast(1.0)),
    ]
}

/// Each against the same with no credentials.
fn security() -> Vec<Row> {
    use Credentials::{MutualTls, Secret};
    let connect = ("connect", ", 1,000 connections: time until all are up", SetUp);
    let many = "--connections 1000 -n 1000 -s 64";
    let rows = [
        (Secret, "shm", connect, many, AtMost(1.2)),
        (Secret, "tcp", connect, many, AtMost(1.2)),
        (MutualTls, "tcp", connect, many, Target::None),
        (MutualTls, "tcp", ("call-4k", " call, 4 KiB: round trip", P50), "-s 4k", Target::None),
        (MutualTls, "tcp", ("call-4m", " call, 4 MiB: rate", Rate), "-s 4M -q 2", Target::None),
    ];
    let rows = rows.map(|(credentials, link, (name, case, metric), options, target)| {
        let options = format!("--mode embedded --idle busy --transport {link} {options}");
        let (group, with) =
            if credentials == Secret { ("secret", "A secret") } else { ("tls", "Mutual TLS") };
        let (name, case) = (format!("{group}-{name}-{link}"), format!("{with}, {link}{case}"));
        ours(&name, &case, Subject::Secured(options.clone(), credentials), metric)
            .against(("none", "without", Subject::Bench(options)), target)
    });
    let plain = busy("embedded", &format!("--transport tcp {many}"));
    let again = ("itself", "itself", Subject::Again(plain.clone().into()));
    let control = ours("secret-control", &format!("control: tcp{}", connect.1), plain, SetUp);
    let mut rows = Vec::from(rows);
    rows.insert(2, control.against(again, Target::None));
    rows
}

/// What other traffic and other connections cost.
fn neighbours(link: &str) -> Vec<Row> {
    let row = |name: &str, case: &str, arguments: &str, metric| {
        let subject = probe(&arguments.replace("LINK", link));
        ours(&format!("{name}-{link}"), &format!("{link}{case}"), subject, metric)
    };
    let hundred = || ("100", "100 connections", probe(&format!("connect {link} 100")));
    let thousand = "connect LINK 1000";
    let set_up = row("connect-time", ", 1,000 connections: time until all are up", thousand, SetUp);
    let memory =
        row("connect-memory", ", 1,000 connections: resident memory added", thousand, Memory);
    let each = row(
        "connect-each",
        ": resident memory that a connection adds at one end",
        thousand,
        MemoryEach,
    );
    let case = " call, 4 KiB, beside a stream of 4 MiB calls: p99";
    let beside = row("beside-stream", case, "beside-stream LINK 0", P99);
    let case = " call, 4 KiB, beside 4 MiB calls on each of 32 other connections: p99";
    let among = row("beside-streams", case, "beside-stream LINK 32", P99);
    let case = " call, 64 B, beside 1,000 idle connections: round trip";
    let crowded = row("idle-connections", case, "idle-connections LINK 1000", P50);
    let lonely = ("none", "with none", probe(&format!("idle-connections {link} 0")));
    let first = row("first-call", " call, 4 KiB: the first", "first-call LINK", FirstCall);
    let thousandth = ("1000th", "the thousandth", first.subject.clone());
    vec![
        beside.against_its(P50, ("4m", "one 4 MiB call", untouched(link, "-s 4M")), AtMost(1.0)),
        among.against_its(P50, ("4m", "one 4 MiB call", untouched(link, "-s 4M")), AtMost(1.0)),
        crowded.against(lonely, AtMost(1.1)),
        set_up.against(hundred(), AtMost(10.0)),
        memory.against(hundred(), AtMost(10.0)),
        each.alone(Target::None),
        first.against_its(ThousandthCall, thousandth, Target::None),
    ]
}

fn idleness() -> Vec<Row> {
    let case = "nop, daemon, beside 100 idle clients: round trip";
    let crowded = ours("idle-clients", case, probe("idle-clients 100"), P50);
    let cpu = |name, what| ours(name, &format!("{what}: share of a core"), probe(name), Cpu);
    vec![
        crowded.against(("none", "with none", probe("idle-clients 0")), AtMost(1.1)),
        cpu("idle-daemon", "an idle daemon").alone(AtMost(1.0)),
        cpu("idle-embedded", "an idle embedded context").alone(AtMost(1.0)),
    ]
}

/// A channel on each of Tokio's schedulers, against the plain ring.
fn tokio() -> Vec<Row> {
    let shapes = [
        ("call", 1, ": round trip", P50, AtMost(2.0)),
        ("rate", 32, ", depth 32: rate", Rate, AtLeast(0.5)),
    ];
    let rows = shapes.into_iter().flat_map(|(name, depth, figure, metric, target)| {
        let calls = move |through| probe(&format!("calls {through} {depth}"));
        [("tokio", "current-thread"), ("tokio-worker", "multi-thread")].map(
            |(through, scheduler)| {
                let case = format!("shm call, 64 B, through Tokio's {scheduler} scheduler{figure}");
                ours(&format!("{through}-{name}"), &case, calls(through), metric)
                    .against(("ring", "a `Ring`", calls("ring")), target)
            },
        )
    });
    let ring = probe("calls ring 32");
    let again = ("itself", "itself", Subject::Again(ring.clone().into()));
    let control = ours("tokio-control", "control: the same through a `Ring`", ring, Rate);
    rows.chain([control.against(again, Target::None)]).collect()
}

/// What a command-line tool pays.
fn starts(link: &str) -> Vec<Row> {
    let start = |preset| probe(&format!("start {link} {preset}"));
    let figures = [("time", "time", SetUp), ("memory", "resident memory", Memory)];
    let rows = figures.map(|(name, figure, metric)| {
        let case = format!("{link}, attach and one call with `Config::small`: {figure}");
        ours(&format!("start-{name}-{link}"), &case, start("small"), metric)
            .against(("default", "the defaults", start("default")), AtMost(0.1))
    });
    rows.into()
}

fn verbs() -> Vec<Row> {
    let case = "verbs call, 64 B, on Soft-RoCE in a guest (emulated): best round trip";
    let options = "--bind 192.0.2.1 -s 64 -n 1000";
    let call = ours("verbs-call", case, untouched("rdma", options), P50);
    let case = "verbs call, 64 B, in the guest, default idle policy: best round trip";
    let adaptive =
        Subject::Bench(format!("--mode embedded --untouched --transport rdma {options}"));
    let idling = ours("verbs-idle", case, adaptive, P50);
    vec![
        call.against(ucx("rc_verbs,ud_verbs", "-t ucp_am_lat -s 64", 6667.0), AtMost(1.0)),
        call.against(("raw", "ib_send_lat", Subject::SendLat), AtMost(1.25)),
        idling.against(("busy", "`--idle busy`", call.subject.clone()), AtMost(1.25)),
    ]
}

fn paths() -> Vec<Row> {
    let row = |(name, case, options): (&str, &str, &str)| {
        let run = |addresses: &str| format!("{addresses} --mode embedded -s 4M {options}");
        let both = Subject::Shaped(vec![run(&format!("{FAST},{SLOW} --all-paths"))]);
        let alone = ("sum", "each alone, added", Subject::Shaped(vec![run(FAST), run(SLOW)]));
        let case = format!("4 MiB {case} over two tcp paths of 2 and 1 Gbit/s: bandwidth");
        ours(name, &case, both, Bandwidth).against(alone, AtLeast(0.85))
    };
    let loads = [
        ("paths-call", "calls", "-q 1"),
        ("paths-call-q4", "calls, depth 4,", "-q 4"),
        ("paths-read", "reads", "--op read"),
        ("paths-write", "writes", "--op write"),
    ];
    loads.map(row).into()
}

pub fn all() -> Vec<Row> {
    let parts = [
        storage_loads(),
        nearby_loads(),
        larger_loads(),
        overloads(),
        idle_policies(),
        nops(),
        shm(),
        tcp(),
        own_memory("shm"),
        own_memory("tcp"),
        security(),
        paths(),
        neighbours("shm"),
        neighbours("tcp"),
        idleness(),
        tokio(),
        starts("shm"),
        starts("tcp"),
        verbs(),
    ];
    parts.into_iter().flatten().collect()
}
