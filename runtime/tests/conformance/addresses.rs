//! Addresses, lists of them, listener groups, and connecting again.

use crate::support::{
    Bytes, End, Expect, KIB, Link, Listener, MAX_MESSAGE, MOMENT, Net, SMALL, Setup, Side, Ticket,
    unique_name,
};
use verbring::{Connection, ErrorKind, Op, Outcome, Rights, Transport};

cases! {
    listener_holds_its_address_until_it_ends,
    connect_takes_the_first_address_that_works if |setup| !setup.all_paths,
    listener_takes_every_address_or_none if |setup| !setup.tls && !setup.all_paths,
    group_deals_peers_out_in_turn if Setup::shares_reactors,
    ipv6 if |setup| setup.ipv6_host().is_some(),
    host_name if |setup| setup.host_name().is_some(),
    source_address_and_type_of_service if |setup| matches!(setup.link, Link::Tcp | Link::Rdma(_)),
    reconnect_keeps_the_handle_and_replays_nothing,
    reconnect_keeps_messages_that_found_no_receive,
    reconnect_keeps_only_so_much_for_an_application_that_never_receives if Setup::is_simulated,
    close_delivers_kept_messages_however_long_that_takes if Setup::is_simulated,
    reconnect_passes_a_receive_whose_ring_is_not_reaped if Setup::is_simulated,
    ended_connection_keeps_its_place_only_for_messages_and_says_so if Setup::is_simulated,
    reconnect_fails_over_along_the_list if |setup| !setup.all_paths,
    reconnect_ends_with_close_or_cancel,
    reconnect_prefers_the_first_address_again_once_none_has_answered if Setup::is_simulated,
    reconnect_passes_an_address_that_never_accepts if Setup::is_simulated,
    reconnect_retries_its_first_dial,
}

/// An address that somebody listened on a moment ago.
fn dead_address(end: &End<'_>) -> String {
    let listener = end.listen_with(Op::listen(&end.private_address()));
    end.cancel(listener.ticket);
    listener.address
}

/// Connects to `address`, which leads to `listener`, and makes a call.
fn reach<'net>(
    client: End<'net>,
    server: End<'net>,
    listener: &Listener,
    address: &str,
) -> Side<'net> {
    let listener = Listener { address: address.into(), ..*listener };
    let (dialled, accepted) = client.connect(&server, &listener);
    let client = Side::new(client, dialled);
    client.exchange(&Side::new(server, accepted), 9000, 9000);
    client
}

fn listener_holds_its_address_until_it_ends(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let listener = server.listen_with(Op::listen(&server.private_address()));
    server.refuses(Op::listen(&listener.address), ErrorKind::AddressInUse);
    let (dialled, accepted) = client.connect(&server, &listener);
    server.cancel(listener.ticket);
    let error = client.refuses(Op::connect(&listener.address), ErrorKind::Refused).error;
    assert!(error.to_string().contains(&listener.address), "{error}");
    Side::new(client.clone(), dialled).ping(&Side::new(server.clone(), accepted));

    // On a loaded machine its time may be up before it is listening.
    let brief = server.watch(Op::listen(&server.any_address()).timeout(4 * MOMENT));
    let first = server.next(brief);
    let last = if first.more { server.finish(brief) } else { first };
    assert_eq!(last.result.unwrap_err().kind(), ErrorKind::TimedOut);
}

fn connect_takes_the_first_address_that_works(net: &Net) {
    let server = net.end();
    let (listener, unused) = (server.listen(), server.listen());
    let dead = dead_address(&server);
    let list = format!("{dead},{},{},", listener.address, unused.address);
    let client = reach(net.end(), server.clone(), &listener, &list);
    let info = client.info(client.connection);
    assert_eq!(info.peer, listener.address);
    assert!(info.passed_over.contains(&dead), "{info:?}");
    assert!(!server.has(unused.ticket));

    let also_dead = dead_address(&server);
    let list = format!("{dead},{also_dead}");
    let error = client.refuses(Op::connect(&list), ErrorKind::Refused).error.to_string();
    assert!(error.contains(&dead) && error.contains(&also_dead), "{error}");
}

fn listener_takes_every_address_or_none(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let mut wanted = [(); 2].map(|()| (server.any_address(), net.setup.transport())).to_vec();
    if !net.setup.is_simulated() {
        wanted.push((format!("shm://{}", unique_name()), Transport::Shm));
        wanted.push(("tcp://127.0.0.1:0".into(), Transport::Tcp));
    }
    let list: Vec<_> = wanted.iter().map(|(address, _)| address.as_str()).collect();
    let listener = server.listen_with(Op::listen(&list.join(",")));
    let bound: Vec<_> = listener.address.split(',').collect();
    assert_eq!(bound.len(), wanted.len());
    for (address, (_, transport)) in bound.iter().zip(&wanted) {
        let one = Listener { address: address.to_string(), ..listener };
        assert_eq!(client.info(client.connect(&server, &one).0).transport, *transport);
    }

    let free = dead_address(&server);
    server.refuses(Op::listen(&format!("{free},{}", bound[0])), ErrorKind::AddressInUse);
    assert_eq!(server.listen_with(Op::listen(&free)).address, free);
}

fn group_deals_peers_out_in_turn(net: &Net) {
    let client = net.end_with(|config| config.max_connections = 16);
    let address = client.any_address();
    let members = net.neighbours().map(|end| (end.listen_with(Op::listen(&address).group()), end));
    let bound = &members[0].0.address;
    assert_eq!(bound, &members[1].0.address);
    let deal = || {
        let connect = client.submit(Op::connect(bound));
        let chosen = || members.iter().position(|(listener, end)| end.has(listener.ticket));
        net.until_completed(|| chosen().is_some());
        let nth = chosen().unwrap();
        members[nth].1.accept(&members[nth].0);
        client.finish(connect).connected();
        nth
    };
    let first = deal();
    assert_eq!([deal(), deal(), deal()], [1 - first, first, 1 - first]);

    // It takes seconds, and does not depend on the link.
    if net.setup.link == crate::support::Link::Shm {
        // One that has hung gets no more peers.
        let waiting = client.submit(Op::connect(bound));
        let (listener, hung) = &members[first];
        let neglected = hung.next(listener.ticket).incoming().connection;
        net.pass(200 * MOMENT);
        assert_eq!([deal(), deal()], [1 - first; 2]);
        hung.run(Op::accept(neglected)).connected();
        client.finish(waiting).connected();
        assert_eq!(deal() + deal(), 1);
    }

    members[0].1.cancel(members[0].0.ticket);
    assert_eq!([deal(), deal()], [1, 1]);
}

fn ipv6(net: &Net) {
    let (server, host) = (net.end(), net.setup.ipv6_host().unwrap());
    let listener = server.listen_with(Op::listen(&net.setup.address(&format!("[{host}]"), 0)));
    assert!(listener.address.contains(&format!("[{host}]:")), "{}", listener.address);
    reach(net.end(), server, &listener, &listener.address);
}

fn host_name(net: &Net) {
    let (server, name) = (net.end(), net.setup.host_name().unwrap());
    let listener = server.listen_with(Op::listen(&net.setup.address(&name, 0)));
    let (_, port) = listener.address.rsplit_once(':').unwrap();
    reach(net.end(), server, &listener, &net.setup.address(&name, port.parse().unwrap()));
}

fn source_address_and_type_of_service(net: &Net) {
    let source = net.setup.second_host();
    let client = net.end_with(|config| {
        (config.source_address, config.type_of_service) = (Some(source), Some(0x60));
    });
    let (a, b) = Side::join(client, net.end());
    a.ping(&b);
    let peer = b.info(b.connection).peer;
    assert!(peer.contains(&source.to_string()), "{peer} is not {source}");
}

fn reconnect_keeps_the_handle_and_replays_nothing(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let listener = server.listen();
    let connect = client.watch(Op::connect(&listener.address).header(b"me").reconnect());
    let b = Side::new(server.clone(), server.accept(&listener));
    let a = Side::new(client.clone(), client.next(connect).connected().connection);
    let (unanswered, _) = (a.submit(a.call()), b.submit(b.call()));
    let (old_request, old_region) =
        (a.receive().request(), b.expose(&a, Bytes::new(8, 0), Rights::ALL));
    b.receive().request();

    b.fails(Op::close(b.connection).timeout(MOMENT), ErrorKind::TimedOut);
    a.finish(unanswered).cut_short();
    let lost = a.next(connect);
    assert_eq!((lost.connection, lost.more), (a.connection, true));
    lost.disconnected();
    let while_down = a.run(a.send().body(a.alloc(7)));
    assert_eq!(while_down.result.unwrap_err().outcome(), Outcome::NotSent);
    assert_eq!(while_down.sent.len(), 7);

    let incoming = b.next(listener.ticket).incoming();
    assert_eq!(&*incoming.header, b"me");
    let b = b.on(b.run(Op::accept(incoming.connection)).connected().connection);
    assert_eq!(a.next(connect).connected().connection, a.connection);
    while let Some(event) = a.try_next(a.inbox) {
        event.disconnected();
    }

    let fresh = b.submit(b.call());
    let request = a.receive().request();
    assert!(a.client.is_cancelled(old_request) && !a.client.is_cancelled(request));
    assert!(a.run(Op::reply(old_request).header(b"stale")).result.is_err());
    a.run(Op::reply(request).header(b"fresh")).done();
    assert_eq!(&*b.finish(fresh).header, b"fresh");
    let _new_region = b.expose(&a, Bytes::new(8, 0), Rights::ALL);
    a.fails(Op::read(a.connection, old_region.handle(), 0, a.alloc(8)), ErrorKind::UnknownRegion);
    a.ping(&b);
}

/// The server accepts, sends the one message that it has credit for, and closes.
fn send_and_leave(
    server: &End<'_>,
    listener: &Listener,
    dialler: (&End<'_>, Ticket),
    body: Bytes,
) -> Connection {
    let (client, connect) = dialler;
    let to = server.accept(listener);
    let connection = client.next(connect).connected().connection;
    server.run(Op::send(to).header(b"first").body(server.buf(body))).done();
    server.run(Op::close(to)).done();
    client.next(connect).disconnected();
    connection
}

fn reconnect_keeps_messages_that_found_no_receive(net: &Net) {
    for receives_while_down in [false, true] {
        let (client, server) = (net.end(), net.end());
        let listener = server.listen();
        let connect = client.watch(Op::connect(&listener.address).reconnect());
        let bodies = [100 * KIB, 0, 100, SMALL].map(|len| Bytes::new(len, len));
        bodies
            .iter()
            .for_each(|&it| _ = send_and_leave(&server, &listener, (&client, connect), it));
        let early = receives_while_down.then(|| client.start_receive(Op::receive()));
        early.inspect(|&early| net.until_completed(|| client.has(early)));
        let to = server.accept(&listener);
        let connection = client.next(connect).connected().connection;
        server.run(Op::send(to).header(b"last")).done();
        net.pass(MOMENT);
        let receive = early.unwrap_or_else(|| client.start_receive(Op::receive_from(connection)));
        for bytes in bodies {
            let first = client.next(receive).carrying(bytes);
            assert_eq!((&*first.header, first.connection), (&b"first"[..], connection));
        }
        assert_eq!(&*client.next(receive).header, b"last");
    }
}

fn reconnect_keeps_only_so_much_for_an_application_that_never_receives(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let listener = server.listen();
    let connect = client.watch(Op::connect(&listener.address).reconnect());
    for len in [MAX_MESSAGE / 2].into_iter().chain([0; 70]) {
        send_and_leave(&server, &listener, (&client, connect), Bytes::new(len, 0));
    }
    let to = server.accept(&listener);
    let connection = client.next(connect).connected().connection;
    assert_eq!(client.connection_stats(connection).parked, 65);
    let large = server.submit(Op::send(to).body(server.alloc(100 * KIB)));
    net.until("the stall is reported", || !client.stats().stalled.is_empty());
    server.cancel(large).failed(ErrorKind::Cancelled, Outcome::Unknown);
    client.run(Op::close(connection)).done();
    assert_eq!(client.stats().receive_in_use, 0);
}

fn close_delivers_kept_messages_however_long_that_takes(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let (listener, bytes) = (server.listen(), Bytes::new(100, 0));
    let connect = client.watch(Op::connect(&listener.address).reconnect());
    let connection = send_and_leave(&server, &listener, (&client, connect), bytes);
    server.cancel(listener.ticket);
    let (busy, flooder) = (client.sibling(), net.end());
    let (from, to) = busy.connect(&flooder, &flooder.listen());
    busy.start_receive(Op::receive_from(from));
    busy.pause();
    (0..300).for_each(|_| _ = flooder.run(Op::send(to).timeout(MOMENT)));
    let receive = busy.watch(Op::receive_from(connection));
    let close = client.submit(Op::close(connection));
    net.pass(100 * MOMENT);
    assert!(!client.has(close));
    busy.resume();
    busy.next(receive).carrying(bytes);
    client.finish(close).done();
    busy.discard_completions();
}

fn reconnect_passes_a_receive_whose_ring_is_not_reaped(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let (listener, bodies) = (server.listen(), [0, 1, 2].map(|seed| Bytes::new(100, seed)));
    let connect = client.watch(Op::connect(&listener.address).reconnect());
    let mut to = server.accept(&listener);
    let connection = client.next(connect).connected().connection;
    let (busy, flooder) = (client.sibling(), net.end());
    let (from, flooded) = busy.connect(&flooder, &flooder.listen());
    busy.start_receive(Op::receive_from(from));
    busy.pause();
    (0..300).for_each(|_| _ = flooder.run(Op::send(flooded).timeout(MOMENT)));
    let receive = busy.watch(Op::receive_from(connection));
    for bytes in bodies {
        server.run(Op::send(to).body(server.buf(bytes))).done();
        server.run(Op::close(to)).done();
        client.next(connect).disconnected();
        to = server.accept(&listener);
        client.next(connect).connected();
    }
    server.cancel(listener.ticket);
    server.run(Op::close(to)).done();
    client.next(connect).disconnected();
    let stalls = client.stats().stalls;
    net.pass(std::time::Duration::from_secs(10));
    assert!(client.stats().stalls <= stalls + 1, "each dial is a stall");
    busy.resume();
    bodies.into_iter().for_each(|bytes| _ = busy.next(receive).carrying(bytes));
    busy.discard_completions();
}

fn ended_connection_keeps_its_place_only_for_messages_and_says_so(net: &Net) {
    let (server, caller, sender) = (net.end(), net.end(), net.end());
    let listener = server.listen();
    let [(to_call, called), (to_send, sent_to)] =
        [&caller, &sender].map(|peer| peer.connect(&server, &listener));
    caller.submit(Op::call(to_call));
    sender.run(Op::send(to_send).header(b"last")).done();
    let has_parked = |connection| server.connection_stats(connection).parked == 1;
    net.until("both are parked", || has_parked(called) && has_parked(sent_to));
    caller.vanish();
    sender.vanish();
    net.pass(std::time::Duration::from_secs(3));
    let why = |connection| server.run(Op::send(connection)).result.unwrap_err().kind();
    assert_eq!(why(called), ErrorKind::UnknownConnection);
    let verbring::ClientStats { stalled, stalls, .. } = server.stats();
    assert_eq!(stalls, 1);
    assert!(matches!(&stalled[..], [one] if one.holder.contains("has ended")), "{stalled:?}");
    assert_eq!(&*server.next(server.watch(Op::receive())).message().header, b"last");
    net.until("it is over", || why(sent_to) == ErrorKind::UnknownConnection);
    assert!(server.stats().stalled.is_empty());
    server.discard_completions();
}

fn reconnect_fails_over_along_the_list(net: &Net) {
    let (client, primary, spare) = (net.end(), net.end(), net.end());
    let first = primary.listen_with(Op::listen(&primary.private_address()));
    let second = spare.listen();
    let connect =
        client.watch(Op::connect(&format!("{},{}", first.address, second.address)).reconnect());
    primary.accept(&first);
    let connection = client.next(connect).connected().connection;
    assert_eq!(client.info(connection).peer, first.address);

    primary.vanish();
    client.next(connect).disconnected();
    let spare = Side::new(spare.clone(), spare.accept(&second));
    assert_eq!(client.next(connect).connected().connection, connection);
    let info = client.info(connection);
    assert_eq!(info.peer, second.address);
    assert!(info.passed_over.contains(&first.address), "{info:?}");
    Side::new(client, connection).exchange(&spare, 100_000, 100_000);
}

fn reconnect_prefers_the_first_address_again_once_none_has_answered(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let listener =
        server.listen_with(Op::listen(&[(); 2].map(|()| server.private_address()).join(",")));
    let connect = client.watch(Op::connect(&listener.address).reconnect());
    let accepted = server.accept(&listener);
    let connection = client.next(connect).connected().connection;
    let first = client.info(connection).peer;
    server.cancel(listener.ticket);
    server.run(Op::close(accepted)).done();
    client.next(connect).disconnected();
    net.pass(10 * MOMENT);
    server.accept(&server.listen_with(Op::listen(&listener.address)));
    client.next(connect).connected();
    assert_eq!(client.info(connection).peer, first);
}

fn reconnect_passes_an_address_that_never_accepts(net: &Net) {
    let client = net.end_with(|config| config.handshake_timeout = 10 * MOMENT);
    let (hung, spare) = (net.end(), net.end());
    let (first, second) = (hung.listen(), spare.listen());
    let connect =
        client.watch(Op::connect(&format!("{},{}", first.address, second.address)).reconnect());
    spare.accept(&second);
    client.next(connect).connected();
}

fn reconnect_retries_its_first_dial(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let address = dead_address(&server);
    let connect = || Op::connect(&address).reconnect();
    let started = net.now();
    client.refuses(connect().timeout(3 * MOMENT), ErrorKind::TimedOut);
    assert!(net.now() - started >= 3 * MOMENT);
    let with_unusable = format!("{address},tcp://[fe80::1]:1");
    client
        .refuses(Op::connect(&with_unusable).reconnect().timeout(3 * MOMENT), ErrorKind::TimedOut);
    client.refuses(Op::connect("nonsense").reconnect(), ErrorKind::InvalidInput);

    let [cancelled, waiting] = [(); 2].map(|()| client.watch(connect()));
    net.pass(2 * MOMENT);
    client.cancel(cancelled);
    let listener = server.listen_with(Op::listen(&address));
    server.accept(&listener);
    client.next(waiting).connected();

    let rejected = client.submit(connect());
    server.run(Op::reject(server.next(listener.ticket).incoming().connection)).done();
    client.finish(rejected).failed(ErrorKind::Rejected, Outcome::NotSent);
}

fn reconnect_ends_with_close_or_cancel(net: &Net) {
    let (client, server) = (net.end(), net.end());
    let (listener, inbox) = (server.listen(), server.watch(Op::receive()));
    for cancels in [false, true] {
        let connect = client.watch(Op::connect(&listener.address).reconnect());
        server.accept(&listener);
        let connection = client.next(connect).connected().connection;
        if cancels {
            client.cancel(connect);
        } else {
            client.run(Op::close(connection)).done();
            client.finish(connect);
        }
        server.next(inbox).disconnected();
        client.finds_gone(connection);
    }
    net.pass(4 * MOMENT);
    assert!(!server.has(listener.ticket), "the client connected again");
}
