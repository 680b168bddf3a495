//! Two tcp paths with rates of 2:1, in namespaces that are made for one run.

use crate::Result;
use crate::figures::{Figures, Metric};
use crate::subject::{Setting, output};
use std::process::Command;
use std::time::Duration;

pub const FAST: &str = "tcp://127.0.1.1:7471";
pub const SLOW: &str = "tcp://127.0.2.1:7471";

/// Some dozens of calls.
const LEAST_TIME: Duration = Duration::from_secs(1);

/// Takes the bench, the server's options, and then the client's. The server ends with the namespace.
const SCRIPT: &str = r#"
    PATH=$PATH:/usr/sbin:/sbin
    ip link set lo up
    tc qdisc add dev lo root handle 1: htb
    for path in 1:2000mbit 2:1000mbit; do
        number=${path%:*}
        tc class add dev lo parent 1: classid "1:$number" htb rate "${path#*:}" burst 128k cburst 128k quantum 65536
        for end in src dst; do
            tc filter add dev lo parent 1: protocol ip u32 match ip $end "127.0.$number.1" flowid "1:$number"
        done
    done
    exec 3< <("$0" serve $1 2>/dev/null)
    read -r _ <&3
    "$0" run --json "${@:2}"
"#;

/// The bandwidths of one run of `verbring-bench` for each of `runs`, added up.
pub fn run(runs: &[String], setting: &Setting) -> Result<Figures> {
    let ([client, server], mut sum) = (setting.cpus, 0.0);
    let time = setting.time.max(LEAST_TIME).as_secs_f64();
    for options in runs {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "--pid", "--kill-child", "bash", "-ec", SCRIPT]);
        command.arg(&setting.bench).arg(format!("{FAST},{SLOW} --mode embedded --cpus {server}"));
        command.args(format!("{options} -D {time} --warmup 0.3 --cpus {client}").split(' '));
        let report: serde_json::Value =
            serde_json::from_str(&output(&mut command, setting.deadline())?)?;
        sum += report["bytes_per_s"].as_f64().ok_or("the bench reports no bandwidth")?;
    }
    Ok([(Metric::Bandwidth, sum)].into())
}
