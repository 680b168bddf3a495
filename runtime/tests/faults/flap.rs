//! Links that stall or break, and connections that come back.

use crate::order::Verb;
use crate::peer::{Line, Peer};
use crate::support::{Expect, MAX_MESSAGE, MOMENT, Net};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, RwLock};
use std::thread::{self, JoinHandle};
use verbring::{Config, ErrorKind, Op, Outcome};

/// Carries tcp connections over loopback.
struct Proxy {
    address: String,
    /// Nothing passes while this is locked for writing.
    gate: Arc<RwLock<()>>,
    sockets: Arc<Mutex<Vec<TcpStream>>>,
    listener: TcpListener,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("tcp://{}", listener.local_addr().unwrap());
        let (gate, sockets) = (Arc::default(), Arc::<Mutex<Vec<_>>>::default());
        let server = server.trim_start_matches("tcp://").to_owned();
        let (door, shared_gate, known) =
            (listener.try_clone().unwrap(), Arc::clone(&gate), sockets.clone());
        let thread = thread::spawn(move || {
            thread::scope(|scope| {
                for near in door.incoming().map_while(Result::ok) {
                    let far = TcpStream::connect(&server).unwrap();
                    let copies = [&near, &far].map(|socket| socket.try_clone().unwrap());
                    // Locked first, so that no cut after the first byte can miss them.
                    let mut known = known.lock().unwrap();
                    for (from, to) in [(near, &copies[1]), (far, &copies[0])] {
                        let (to, gate) = (to.try_clone().unwrap(), &*shared_gate);
                        scope.spawn(move || carry(from, to, gate));
                    }
                    known.extend(copies);
                }
            });
        });
        Self { address, gate, sockets, listener, thread: Some(thread) }
    }

    fn cut(&self) {
        self.sockets
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, gate: &RwLock<()>) {
    let mut bytes = vec![0; 64 << 10];
    _ = to.set_nodelay(true);
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        drop(gate.read());
        if to.write_all(&bytes[..len]).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Both);
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
        self.cut();
        self.thread.take().map(JoinHandle::join);
    }
}

pub fn a_short_stall_costs_nothing(net: &Net) {
    let server = Peer::server(net, crate::peer::default_timers);
    let proxy = Proxy::to(&server.address);
    let mut client = Peer::loader(net, &proxy.address, crate::peer::default_timers);
    let stall = proxy.gate.write();
    net.pass(Config::default().keepalive / 4);
    drop(stall);
    let report = client.progress(30);
    assert_eq!((report.failures, report.lost), (0, 0));
    [client, server].into_iter().for_each(Peer::finish);
}

pub fn a_long_stall_or_a_cut_fails_over(net: &Net) {
    let keepalive = |config: &mut Config| config.keepalive = net.setup.shortest_safe_keepalive();
    let (mut server, end) = (Peer::server(net, keepalive), net.end_with(keepalive));
    let [first, second] = [(); 2].map(|()| Proxy::to(&server.address));
    let connect =
        end.watch(Op::connect(&format!("{},{}", first.address, second.address)).reconnect());
    let line = Line { end: &end, to: end.next(connect).connected().connection };
    let moves_to = |proxy: &Proxy, lost_call| {
        end.finish(lost_call).failed(ErrorKind::PeerLost, Outcome::Unknown);
        assert_eq!(end.next(connect).disconnected().kind(), ErrorKind::PeerLost);
        assert_eq!(end.next(connect).connected().connection, line.to, "the handle survives");
        assert_eq!(end.info(line.to).peer, proxy.address);
        assert_eq!(
            end.connection_stats(line.to).traffic.messages_sent,
            0,
            "something was replayed"
        );
        line.echo(MAX_MESSAGE, 2);
    };
    let (region, stall) = (line.region(), first.gate.write());
    moves_to(&second, line.call(Verb::Echo, MAX_MESSAGE, 1));
    end.refuses(Op::read(line.to, region, 0, end.alloc(8)), ErrorKind::UnknownRegion);
    drop(stall);
    let held = line.call(Verb::Hold, 64, 0);
    line.echo(0, 0);
    second.cut();
    moves_to(&first, held);
    line.close();
    server.settle();
    server.finish();
}

pub fn servers_return_in_another_order(net: &Net) {
    let (end, [first, second]) = (net.end(), [(); 2].map(|()| Peer::server(net, |_| ())));
    let addresses = [first.address.clone(), second.address.clone()];
    let connect = end.watch(Op::connect(&addresses.join(",")).reconnect());
    let line = Line { end: &end, to: end.next(connect).connected().connection };
    drop(second);
    let mut server = first;
    for address in [&addresses[1], &addresses[0]] {
        drop(server);
        end.next(connect).disconnected();
        // Long enough for attempts at both addresses to fail.
        net.pass(3 * MOMENT);
        let error = end.run(Op::call(line.to)).result.unwrap_err();
        assert_eq!(error.outcome(), Outcome::NotSent, "{error}");
        server = Peer::server_at(net, address, |_| ());
        assert_eq!(end.next(connect).connected().connection, line.to, "the handle survives");
        assert_eq!(&end.info(line.to).peer, address);
        line.echo(MAX_MESSAGE, 1);
    }
    line.close();
    server.finish();
}
