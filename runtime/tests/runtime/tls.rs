//! TLS on tcp: who gets in, and what the others are told. The conformance suite runs over it too.

use crate::strangers::{dial, greeting, hello};
use crate::support::{Authority, End, Expect, Link, Net, Place, Setup, Side, secret, unique_name};
use rcgen::{CertificateParams, DnType, SanType, date_time_ymd};
use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use verbring::{ErrorKind, Op, Tls, TlsFiles};

tests! {
    each_end_learns_whom_the_other_is,
    bad_certificates_are_named,
    neither_end_settles_for_plain_tcp_or_another_link,
    secret_is_bound_to_the_session,
    pem_files_are_read_as_people_save_them,
    bad_files_are_named_and_not_quoted,
    openssl_completes_a_handshake unless lacks_openssl,
}

const LOOPBACK: &[&str] = &["127.0.0.1"];

fn on_tcp(case: impl FnOnce(&Net, &Authority)) {
    Net::run(Setup::new(Link::Tcp, Place::Thread), |net| case(net, &Authority::new()));
}

fn end<'net>(net: &'net Net, files: &TlsFiles) -> End<'net> {
    net.end_with(|config| config.tls = Some(Tls::load(files).unwrap()))
}

fn mutual(mut files: TlsFiles) -> TlsFiles {
    files.mutual = true;
    files
}

#[track_caller]
fn fails(end: &End<'_>, op: Op<'_>, kind: ErrorKind, words: &str) {
    let error = end.refuses(op, kind).error.to_string();
    assert!(error.contains(words) && error.contains("; "), "{error}");
}

fn each_end_learns_whom_the_other_is() {
    fn subject_only(params: &mut CertificateParams) {
        params.distinguished_name.push(DnType::CommonName, "a,b\u{202e}\u{1b}[2J");
    }
    fn uri(params: &mut CertificateParams) {
        params.subject_alt_names.push(SanType::URI("spiffe://test/gateway".try_into().unwrap()));
    }
    for place in [Place::Thread, Place::Daemon] {
        Net::run(Setup::new(Link::Tcp, place), |net| {
            let ca = Authority::new();
            let server = end(net, &mutual(ca.issue(&["127.0.0.1", "node.test"])));
            let listener = server.listen();
            for (files, identity) in [
                (ca.issue(&["gateway.test", "other.test"]), "DNS:gateway.test"),
                (ca.issue_with(&[], uri), "URI:spiffe://test/gateway"),
                (ca.issue_with(&[], subject_only), r"CN=a\,b\u{202e}\1b[2J"),
            ] {
                let client = end(net, &files);
                let connect = client.submit(Op::connect(&listener.address));
                // In time to decide by it.
                let incoming = server.next(listener.ticket).incoming().connection;
                assert_eq!(server.info(incoming).identity, identity);
                server.run(Op::accept(incoming)).connected();
                let info = client.info(client.finish(connect).connected().connection);
                assert_eq!((info.tls, info.secret, &*info.identity), (true, false, "IP:127.0.0.1"));
            }
            let (client, server) =
                Side::join(end(net, &ca.trusted()), end(net, &ca.issue(LOOPBACK)));
            client.ping(&server);
            assert_eq!(server.info(server.connection).identity, "");
        });
    }
}

fn bad_certificates_are_named() {
    fn expired(params: &mut CertificateParams) {
        params.not_after = date_time_ymd(2001, 2, 3);
    }
    fn early(params: &mut CertificateParams) {
        params.not_before = date_time_ymd(3001, 2, 3);
    }
    fn endless_name(params: &mut CertificateParams) {
        params.subject_alt_names.push(SanType::URI("a".repeat(252).try_into().unwrap()));
    }
    on_tcp(|net, ca| {
        let (other, good) = (Authority::new(), || mutual(ca.issue(LOOPBACK)));
        let trusting_ours = |mut files: TlsFiles| {
            files.ca = ca.trusted().ca;
            files
        };
        let mut renaming = ca.trusted();
        renaming.server_name = Some("else.test".into());
        for (server, client, words) in [
            (ca.issue_with(LOOPBACK, expired), ca.trusted(), "expired at 2001-02-03"),
            (ca.issue_with(LOOPBACK, early), ca.trusted(), "not valid until 3001-02-03"),
            (ca.issue(&["node.test"]), ca.trusted(), "not for the name \"127.0.0.1\""),
            (ca.issue(LOOPBACK), renaming, "not for the name \"else.test\""),
            (other.issue(LOOPBACK), ca.trusted(), "peer's certificate is from an unknown CA"),
            (good(), ca.issue_with(&[], endless_name), "255 bytes"),
            (good(), ca.trusted(), "wants a certificate"),
            (good(), ca.issue_with(LOOPBACK, expired), "this side's certificate expired"),
            (
                good(),
                trusting_ours(other.issue(LOOPBACK)),
                "side's certificate is from an unknown CA",
            ),
        ] {
            let server = end(net, &server);
            let listener = server.listen();
            let connect = Op::connect(&listener.address).reconnect();
            fails(&end(net, &client), connect, ErrorKind::PermissionDenied, words);
            assert!(!server.has(listener.ticket));
        }
    });
}

fn neither_end_settles_for_plain_tcp_or_another_link() {
    on_tcp(|net, ca| {
        let (secure, plain) = (end(net, &ca.issue(LOOPBACK)), net.end());
        let [with, without] = [&secure, &plain].map(End::listen);
        fails(&plain, Op::connect(&with.address), ErrorKind::PermissionDenied, "wants TLS");
        let downgrade = Op::connect(&without.address);
        fails(&secure, downgrade, ErrorKind::PermissionDenied, "does not speak TLS");
        for other in [format!("shm://{}", unique_name()), "rdma://127.0.0.1:1".into()] {
            let list = format!("{},{other}", with.address);
            for op in [Op::connect(&list), Op::listen(&list)] {
                fails(&secure, op, ErrorKind::InvalidInput, "only tcp carries TLS");
            }
        }
        let listen = Op::listen("tcp://127.0.0.1:0");
        fails(&end(net, &ca.trusted()), listen, ErrorKind::InvalidInput, "needs a certificate");
        let mut trusts_none = ca.issue(LOOPBACK);
        trusts_none.ca = None;
        fails(&end(net, &trusts_none), Op::connect(&with.address), ErrorKind::InvalidInput, "a CA");

        let mut answer = Vec::new();
        dial(&with.address, &greeting(1, 1, 0)).read_to_end(&mut answer).unwrap();
        assert_eq!(answer, greeting(2, 2, 2), "a version 1 peer is told the versions");

        let liar = TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = secure.submit(Op::connect(&format!("tcp://{}", liar.local_addr().unwrap())));
        let mut socket = liar.accept().unwrap().0;
        socket.write_all(&greeting(2, 2, 0)).unwrap();
        assert_eq!(secure.finish(connect).result.unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert!(!secure.has(with.ticket) && !plain.has(without.ticket));
    });
}

/// Ends one session with a certificate that the dialler trusts, and passes the first message on in
/// another. Returns that message's answer.
#[allow(deprecated, reason = "the builders take the one provider that is built in")]
fn relay(from: TcpStream, to: &str, files: &TlsFiles, len: usize) -> [u8; 16] {
    use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
    let pem = |path: &Option<_>| fs::read::<&std::path::PathBuf>(path.as_ref().unwrap()).unwrap();
    let certificate = |path| CertificateDer::from_pem_slice(&pem(path)).unwrap();
    let key = PrivateKeyDer::from_pem_slice(&pem(&files.key)).unwrap();
    let server = rustls::ServerConfig::builder().with_no_client_auth();
    let server = server.with_single_cert(vec![certificate(&files.certificate)], key).unwrap();
    let server = rustls::ServerConnection::new(server.into()).unwrap();
    let mut message = vec![0; len];
    rustls::StreamOwned::new(server, from).read_exact(&mut message).unwrap();

    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate(&files.ca)).unwrap();
    let client =
        rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let client = rustls::ClientConnection::new(client.into(), LOOPBACK[0].try_into().unwrap());
    let (mut onward, mut answer) =
        (rustls::StreamOwned::new(client.unwrap(), dial(to, b"")), [0; 16]);
    onward.write_all(&message).unwrap();
    onward.read_exact(&mut answer).unwrap();
    answer
}

fn secret_is_bound_to_the_session() {
    on_tcp(|net, ca| {
        let (files, middle) = (ca.issue(LOOPBACK), TcpListener::bind("127.0.0.1:0").unwrap());
        // Without a secret the same relay gets in, since its certificate is good.
        for (secret, len, refusal) in [(None, 16, 0), (secret("right"), 64, 9)] {
            let [client, server] = [(); 2].map(|()| {
                let tls = Some(Tls::load(&files).unwrap());
                net.end_with(|config| (config.tls, config.secret) = (tls, secret.clone()))
            });
            let listener = server.listen();
            let connect =
                client.submit(Op::connect(&format!("tcp://{}", middle.local_addr().unwrap())));
            let answer = relay(middle.accept().unwrap().0, &listener.address, &files, len);
            assert_eq!(answer[..], greeting(2, 2, refusal));
            assert!(client.finish(connect).result.is_err());
        }
    });
}

fn pem_files_are_read_as_people_save_them() {
    let ways: [fn(String) -> Vec<u8>; 6] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| format!("\u{feff}{}", text.trim_end()).into(),
        |text| format!("Bag Attributes\n  {}", text.replace('\n', " \n\n\t")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| {
            format!(
                "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----{text}"
            )
            .into()
        },
        |text| text.repeat(2).into(),
    ];
    on_tcp(|net, ca| {
        for way in ways {
            let mut files = mutual(ca.issue(LOOPBACK));
            for path in [&mut files.ca, &mut files.certificate, &mut files.key] {
                *path = ca.save(way(fs::read_to_string(path.as_ref().unwrap()).unwrap()));
            }
            let (client, server) = Side::join(end(net, &files), end(net, &files));
            client.ping(&server);
        }
    });
}

fn bad_files_are_named_and_not_quoted() {
    let ca = Authority::new();
    let (good, other) = (ca.issue(LOOPBACK), ca.issue(LOOPBACK));
    let key = fs::read_to_string(good.key.as_ref().unwrap()).unwrap();
    let refused = |words: &str, spoil: &dyn Fn(&mut TlsFiles)| {
        let mut files = good.clone();
        spoil(&mut files);
        let error = Tls::load(&files).unwrap_err().to_string();
        assert!(error.contains(words) && error.contains("; "), "{error}");
        assert!(key.lines().skip(1).all(|line| !error.contains(line)), "{error}");
    };
    refused("not the key of", &|files| files.key = other.key.clone());
    refused("no `BEGIN PRIVATE KEY`", &|files| files.key = good.certificate.clone());
    refused("no `BEGIN CERTIFICATE`", &|files| files.ca = good.key.clone());
    refused("cut short", &|files| files.key = ca.save(&key[..100]));
    refused("passphrase", &|files| files.key = ca.save(key.replace("PRIV", "ENCRYPTED PRIV")));
    refused("needs its key", &|files| files.key = None);
    refused("needs a CA", &|files| (files.ca, files.mutual) = (None, true));
    refused("check the path", &|files| files.ca = Some("/no/such/file".into()));
    refused("a certificate's name", &|files| files.server_name = Some("a b".into()));
    refused("chmod 600", &|files| {
        files.key = ca.save(&key);
        fs::set_permissions(files.key.as_ref().unwrap(), Permissions::from_mode(0o644)).unwrap();
    });
    let mut config = verbring::Config::default();
    config.tls = Some(Tls::load(&good).unwrap());
    let shown = format!("{config:?} {}", serde_json::to_string(&config).unwrap());
    assert!(key.lines().all(|line| !shown.contains(line)));
}

fn lacks_openssl() -> Option<&'static str> {
    Command::new("openssl").arg("version").output().is_err().then_some("needs openssl")
}

fn openssl_completes_a_handshake() {
    on_tcp(|net, ca| {
        let (server, own) = (end(net, &mutual(ca.issue(LOOPBACK))), ca.issue(&["openssl.test"]));
        let listener = server.listen();
        let start = |version| {
            let mut command = Command::new("openssl");
            command.args(["s_client", "-brief", "-verify_return_error", "-verify_ip", "127.0.0.1"]);
            command.args([version, "-connect", listener.address.trim_start_matches("tcp://")]);
            for (flag, file) in
                [("-CAfile", &own.ca), ("-cert", &own.certificate), ("-key", &own.key)]
            {
                command.arg(flag).arg(file.as_ref().unwrap());
            }
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
            command.spawn().unwrap()
        };
        // Both in one record, so that the frame is already decrypted when the reactor gets the link.
        let (mut openssl, bytes) =
            (start("-tls1_3"), [greeting(2, 2, 0), hello(b"verbring", 2, 2, &[])]);
        openssl.stdin.as_mut().unwrap().write_all(&bytes.concat()).unwrap();
        let incoming = server.next(listener.ticket).incoming().connection;
        assert_eq!(server.info(incoming).identity, "DNS:openssl.test");
        let output = openssl.wait_with_output().unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        assert!(report.contains("TLSv1.3") && report.contains("Verification: OK"), "{report}");
        assert!(!start("-tls1_2").wait_with_output().unwrap().status.success());
    });
}
