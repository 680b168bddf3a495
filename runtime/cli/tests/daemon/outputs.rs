//! What `stats` and `top` show.

use crate::load::Echo;
use crate::support::*;
use serde_json::Value;
use verbring::{ErrorKind, Op, Secret};

const HOSTILE: &str = "a\"b\\c\n\u{1b}[2J\u{9b}1m\u{202e}} 1\r\u{7f}é";

fn output(daemon: &Daemon, arguments: &str) -> String {
    let output = verbring(arguments, &daemon.socket).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let is_plain = |letter: char| matches!(letter, ' '..='~' | '\n' | 'é');
    assert!(text.chars().all(is_plain), "{text:?}");
    text
}

#[test]
fn names_stay_plain_text_and_counts_are_right_in_every_form() {
    let daemon = Daemon::start("");
    let client = daemon.attach(small_with(|config| config.name = HOSTILE.into())).unwrap();
    // All that follows fits in the same pages.
    drop(client.pool().alloc(65_536));
    let mut echo = Echo::on(client.ring().unwrap(), &fresh_address());
    for _ in 0..3 {
        let body = client.pool().alloc(5000).unwrap();
        echo.ring.submit(Op::send(echo.caller).body(body)).unwrap();
        (0..2).for_each(|_| drop(next(&mut echo.ring).result.unwrap()));
    }
    let shown = r#"a"b\\c\n\u{1b}[2J\u{9b}1m\u{202e}} 1\r\u{7f}é"#;
    for (arguments, frames) in [("stats", 1), ("top --count 2 --interval 10ms", 2)] {
        let text = output(&daemon, arguments);
        assert_eq!(text.lines().filter(|line| line.ends_with(shown)).count(), frames, "{text}");
        assert_eq!(text.matches(" shm ").count(), 2 * frames, "{text}");
    }

    let json: Value = serde_json::from_str(&output(&daemon, "stats --json")).unwrap();
    let listed = &json["reactors"][0]["clients"][0];
    assert_eq!((&listed["name"], &listed["submitted"]), (&HOSTILE.into(), &7.into()));
    assert_eq!(listed["process"], std::process::id());
    assert_eq!(listed["send_high_water"], 65_536);

    let metrics = output(&daemon, "stats --prometheus");
    assert!(metrics.lines().all(|line| line.starts_with("# ") || line.starts_with("verbring_")));
    let name = shown.replace('\\', r"\\").replace('"', "\\\"");
    let labels = format!(r#"reactor="0",client="1",user="{}",name="{name}""#, listed["user"]);
    assert!(metrics.contains(&format!("\nverbring_client_submitted_total{{{labels}}} 7\n")));
    let sent = metrics.lines().filter(|line| line.starts_with("verbring_connection_sent_bytes"));
    assert_eq!(sent.filter(|line| line.ends_with("} 15000")).count(), 1, "{metrics}");
}

#[test]
fn a_stall_is_shown_with_its_remedy() {
    let daemon = Daemon::start("");
    let mut ring = daemon.attach(small()).unwrap().ring().unwrap();
    let _held: Vec<_> = std::iter::from_fn(|| ring.pool().alloc(4096).ok()).collect();
    ring.submit(Op::alloc(1)).unwrap();
    wait_for(|| output(&daemon, "stats"), |text| text.contains("allocations wait"));
    let top = output(&daemon, "top --count 1 --interval 10ms");
    assert!(top.contains("STALLED") && top.contains("raise `send_bytes`"), "{top}");
    let json: Value = serde_json::from_str(&output(&daemon, "stats --json")).unwrap();
    assert_eq!(json["reactors"][0]["clients"][0]["stalled"][0]["waiter"], "allocations");
    let metrics = output(&daemon, "stats --prometheus");
    let stalls = metrics.lines().find(|line| line.starts_with("verbring_client_stalls_total"));
    assert!(stalls.unwrap().ends_with("} 1"), "{metrics}");
}

#[test]
fn a_secret_shows_in_no_log_or_statistic() {
    const SECRET: &str = "nobody-else-is-to-see-this-secret";
    let ((folder, socket), address) = (fresh_socket(), fresh_address());
    let log = folder.path().join("log");
    let mut command = verbring("daemon --log debug", &socket);
    let mut daemon = Process::start(command.stderr(std::fs::File::create(&log).unwrap()));
    daemon.await_line(&format!("listening on {}", socket.display()));
    let knowing = |text: &str| {
        let config = small_with(|config| config.secret = Some(Secret::new(text).unwrap()));
        attach(&socket, config).unwrap().ring().unwrap()
    };
    let _echo = Echo::on(knowing(SECRET), &address);
    let denied = run(&mut knowing(&format!("{SECRET}-either")), Op::connect(&address));
    assert_refused(denied, ErrorKind::PermissionDenied, "secret");

    let log = wait_for(|| std::fs::read_to_string(&log).unwrap(), |log| log.contains("is wrong"));
    assert!(log.contains("attached a client") && !log.contains(&SECRET[..11]), "{log}");
    for arguments in ["stats", "stats --json", "stats --prometheus"] {
        let shown =
            String::from_utf8(verbring(arguments, &socket).output().unwrap().stdout).unwrap();
        assert!(shown.contains("shm") && !shown.contains(&SECRET[..11]), "{shown}");
    }
}
