//! Measures verbring's latency and throughput; see `verbring-bench --help`.

fn main() -> std::process::ExitCode {
    verbring_bench::main()
}
