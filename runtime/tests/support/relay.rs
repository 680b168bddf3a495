//! A tcp relay on loopback, which stands for a cable that can be slow, frozen or cut.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

#[derive(Default)]
struct State {
    is_frozen: bool,
    is_cut: bool,
    is_over: bool,
    /// After each 4 KiB.
    pause: Duration,
    /// It freezes rather than pass on more bytes than this.
    allowance: Option<usize>,
    sockets: Vec<TcpStream>,
    /// The first bytes that diallers sent.
    heard: Vec<u8>,
}

type Shared = Arc<(Mutex<State>, Condvar)>;

pub struct Relay {
    pub address: String,
    shared: Shared,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn to(address: &str) -> Self {
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), Shared::default());
        let (target, state) =
            (address.trim_start_matches("tcp://").to_owned(), Arc::clone(&shared));
        let address = format!("tcp://{}", listener.local_addr().unwrap());
        let serve = move || {
            thread::scope(|scope| {
                for near in listener.incoming().flatten() {
                    let mut known = state.0.lock().unwrap();
                    if known.is_over {
                        return;
                    }
                    let far = (!known.is_cut).then(|| TcpStream::connect(&target).ok()).flatten();
                    let Some(far) = far else { continue };
                    for (from, to, is_dialler) in [(&near, &far, true), (&far, &near, false)] {
                        let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                        let state = &state;
                        scope.spawn(move || pass_on(from, to, state, is_dialler));
                    }
                    known.sockets.extend([near, far]);
                }
            })
        };
        Self { address, shared, thread: Some(thread::spawn(serve)) }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.shared.0.lock().unwrap());
        self.shared.1.notify_all();
    }

    pub fn freeze(&self) {
        self.change(|state| state.is_frozen = true);
    }

    pub fn freeze_after(&self, bytes: usize) {
        self.change(|state| state.allowance = Some(bytes));
    }

    pub fn cut(&self) {
        self.change(|state| {
            state.allowance = None;
            (state.is_cut, state.is_frozen) = (true, false);
            state.sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
        });
    }

    /// What a freeze held back goes on its way, however stale.
    pub fn mend(&self) {
        self.change(|state| (state.is_cut, state.is_frozen) = (false, false));
    }

    pub fn slow_down(&self, pause: Duration) {
        self.change(|state| state.pause = pause);
    }

    pub fn heard(&self) -> Vec<u8> {
        self.shared.0.lock().unwrap().heard.clone()
    }
}

fn pass_on(
    mut from: TcpStream,
    mut to: TcpStream,
    (state, changed): &(Mutex<State>, Condvar),
    is_dialler: bool,
) {
    to.set_nodelay(true).unwrap();
    let mut bytes = vec![0; 64 << 10];
    loop {
        let len = from.read(&mut bytes).unwrap_or(0);
        let mut known = state.lock().unwrap();
        known.is_frozen |= known.allowance.is_some_and(|left| left < len);
        known.allowance = known.allowance.and_then(|left| left.checked_sub(len));
        let mut known = changed.wait_while(known, |it| it.is_frozen).unwrap();
        if is_dialler && known.heard.len() < 4096 {
            known.heard.extend(&bytes[..len]);
        }
        let pause = known.pause * (len / 4096) as u32;
        drop(known);
        thread::sleep(pause);
        if len == 0 || to.write_all(&bytes[..len]).is_err() {
            _ = to.shutdown(Shutdown::Both);
            return;
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.change(|state| state.is_over = true);
        self.cut();
        _ = TcpStream::connect(self.address.trim_start_matches("tcp://"));
        _ = self.thread.take().map(JoinHandle::join);
    }
}
