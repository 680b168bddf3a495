use super::{Address, MAX_IN_LIST, MAX_NAME, MAX_PATH, Target, look_up};
use crate::error::ErrorKind;
use crate::testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;
use std::net::{IpAddr, SocketAddr};

/// As it is printed, and whether it has a name to look up.
fn address() -> impl Strategy<Value = (String, bool)> {
    let socket = (any::<IpAddr>(), any::<u16>()).prop_map(SocketAddr::from);
    prop_oneof![
        "shm://[a-zA-Z0-9_/:.-]{1,90}".prop_map(|text| (text, false)),
        ("rdma|tcp", socket).prop_map(|(link, socket)| (format!("{link}://{socket}"), false)),
        ("(rdma|tcp)://[a-z][a-z0-9._-]{0,40}", any::<u16>())
            .prop_map(|(host, port)| (format!("{host}:{port}"), true)),
    ]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn lists_print_as_they_were_written(list in vec(address(), 1..=MAX_IN_LIST), comma in " ?, ?") {
        let text = list.iter().map(|(text, _)| text.as_str()).collect::<Vec<_>>().join(&comma);
        let parsed = Address::parse_list(&text).unwrap();
        let printed = parsed.iter().map(|address| (address.to_string(), address.host().is_some()));
        prop_assert_eq!(printed.collect::<Vec<_>>(), list);
    }

    #[test]
    fn any_text_is_an_address_or_one_plain_line(
        text in r"(shm|tcp|RDMA|.)?(://)?([\[\]:,./%0-9a-f\x00\x1b\n ]{0,24}|.{0,300})(:[0-9]{1,6})?",
    ) {
        match Address::parse_list(&text) {
            Ok(list) => prop_assert!(list.iter().all(|one| !one.to_string().contains(char::is_control))),
            Err(error) => {
                let line = error.to_string();
                prop_assert_eq!(error.kind(), ErrorKind::InvalidInput);
                prop_assert!(line.contains("; ") && !line.contains(char::is_control));
            }
        }
    }
}

#[test]
fn limits_are_exact() {
    let list = |len| vec!["shm://a"; len].join(",");
    let name = |len| format!("shm://{}", "n".repeat(len));
    let path = |len: usize| format!("shm:///d/{}", "n".repeat(len - 3));
    let port = |port| format!("tcp://host:{port}");
    for (most, over) in [
        (list(MAX_IN_LIST), list(MAX_IN_LIST + 1)),
        (name(MAX_NAME), name(MAX_NAME + 1)),
        (list(MAX_IN_LIST) + ",", list(MAX_IN_LIST + 1) + ","),
        (path(MAX_PATH), path(MAX_PATH + 1)),
        (port(65_535), port(65_536)),
    ] {
        assert!(
            Address::parse_list(&most).is_ok() && Address::parse_list(&over).is_err(),
            "{over}"
        );
    }
}

#[test]
fn addresses_are_read_as_the_usual_tools_write_them() {
    let forms = [
        ("tcp://192.0.2.1:1, ", "192.0.2.1:1"),
        ("tcp://192.0.2.1/24:1", "192.0.2.1:1"),
        ("rdma://[::ffff:192.0.2.1]:1", "192.0.2.1:1"),
        ("tcp://[2001:0DB8:0:0:0:0:0:1/64]:1/", "[2001:db8::1]:1"),
        ("tcp://[fe80::1%7]:1", "[fe80::1%7]:1"),
        ("rdma://[fe80::1%lo]:1", "[fe80::1%1]:1"),
        ("tcp://[fe80::1%lo/64]:1", "[fe80::1%1]:1"),
        ("tcp://[fe80::1/64%lo]:1", "[fe80::1%1]:1"),
        ("tcp://127.1:1", "127.0.0.1:1"),
        ("tcp://0x7f.0.0.010:1", "127.0.0.8:1"),
    ];
    for (text, meant) in forms {
        let [address] = &Address::parse_list(text).unwrap()[..] else { panic!("{text}") };
        let found = address.host().map(|name| look_up(name).unwrap()).unwrap_or_default();
        assert_eq!(address.targets(&found), Ok(vec![Target::Socket(meant.parse().unwrap())]));
    }
    for text in [",", "shm://a,,", "shm://a,,shm://b", "tcp://1.2.3.4/33:1", "tcp://[fe80::1%]:1"] {
        assert!(Address::parse_list(text).is_err(), "{text}");
    }
}

#[test]
fn only_shm_and_loopback_tcp_stay_on_the_host() {
    for local in ["shm://a", "TCP://127.0.0.1/8:1, tcp://[::1]:1,", "tcp://[::ffff:127.0.0.9]:0"] {
        assert_eq!(super::stays_on_host(local), Ok(true), "{local}");
    }
    assert_eq!(super::stays_on_host("tcp://127.1:1"), Ok(true));
    for wide in ["tcp://0.0.0.0:1", "tcp://0:1", "shm://a,tcp://[::]:1", "rdma://127.0.0.1:1"] {
        assert_eq!(super::stays_on_host(wide), Ok(false), "{wide}");
    }
}
