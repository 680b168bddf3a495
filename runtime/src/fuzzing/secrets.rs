//! The handshakes with a secret, between honest ends, with the input cutting and altering what
//! passes. Whatever is altered, the side that hears it does not go on.

use super::dice::Dice;
use crate::info::Transport;
use crate::link::socket::ActsFor;
use crate::link::socket::exchange::{Exchange, Step};
use crate::link::verbs::greeting::{Challenge, Credential, Greeting, ask, decode_refusal};
use crate::trust::{Nonce, Secret};
use std::sync::LazyLock;

/// A listener accepts the first two. They are told apart by their places, since `==` makes proofs.
static SECRETS: LazyLock<[Secret; 3]> =
    LazyLock::new(|| ["a", "b", "c"].map(|letter| Secret::new(letter.repeat(32)).unwrap()));

/// Plays one input.
pub fn run(input: &[u8]) {
    let dice = &mut Dice(input);
    let nth = dice.below(3);
    // One at a time, so that a change to one's choices does not shift the others'.
    match dice.below(3) {
        0 => on_a_socket(nth, dice),
        1 => in_private_data(nth, dice),
        _ => strangers(&SECRETS[..nth], dice),
    }
}

fn nonce(dice: &mut Dice) -> Nonce {
    [dice.byte(); 16]
}

/// Returns whether it changed anything.
fn alter(message: &mut [u8], dice: &mut Dice) -> bool {
    let before = message.to_vec();
    for _ in 0..dice.pick(&[3, 1, 0, 0, 0]) {
        message[dice.below(message.len())] = dice.byte();
    }
    before != message
}

/// `None` is an error.
fn deliver(mut message: &[u8], to: &mut Exchange, dice: &mut Dice) -> Option<Step> {
    while !message.is_empty() {
        let len = (1 + dice.below(80)).min(message.len()).min(to.wanted());
        assert!(len > 0, "it waits, and wants nothing");
        match to.hear(message.split_off(..len).unwrap()) {
            Ok(Step::Wait) => {}
            outcome => return outcome.ok(),
        }
    }
    Some(Step::Wait)
}

fn on_a_socket(nth: usize, dice: &mut Dice) {
    let (secret, accepted) = (&SECRETS[nth], &SECRETS[..2]);
    let sessions = [(); 2].map(|()| dice.one_in(8).then_some([1; 32]));
    let link = if dice.one_in(16) { Transport::Shm } else { Transport::Tcp };
    let (mut dialler, mut claim) = Exchange::claim(secret, link, sessions[0], nonce(dice));
    let mut listener = Exchange::listen(accepted, Transport::Tcp, sessions[1]);
    let is_alike = nth < accepted.len() && sessions[0] == sessions[1] && link == Transport::Tcp;

    let is_good = !alter(&mut claim, dice) && is_alike;
    assert_eq!(deliver(&claim, &mut listener, dice) == Some(Step::Challenge), is_good);
    if !is_good {
        return;
    }
    let mut challenge = listener.challenge(nonce(dice));
    let is_good = !alter(&mut challenge, dice);
    assert_eq!(deliver(&challenge, &mut dialler, dice) == Some(Step::Greet), is_good);
    if !is_good {
        return;
    }
    let acts_for = ActsFor::Itself(dice.byte().into());
    let mut greeting = dialler.greeting(acts_for);
    let is_good = !alter(&mut greeting, dice);
    match deliver(&greeting, &mut listener, dice) {
        Some(Step::Done(heard)) => assert!(is_good && heard == acts_for),
        _ => assert!(!is_good),
    }
}

fn in_private_data(nth: usize, dice: &mut Dice) {
    let (secret, accepted) = (&SECRETS[nth], &SECRETS[0]);
    let greeting = Greeting { max_transfer: 1 << 20, ..Default::default() };
    assert_eq!(Credential::decode(&ask(greeting)), Ok(Credential::Asks));
    let issued = Challenge(nonce(dice));
    let mut rejection = issued.encode(None);
    let is_intact = !alter(&mut rejection, dice);
    rejection.resize(dice.pick(&[148, 56, rejection.len()]), 0);
    assert!(!decode_refusal(&rejection).to_string().is_empty());
    let Some(heard) = Challenge::decode(&rejection) else { return assert!(!is_intact) };

    let (mut request, awaited) = heard.answer(secret, greeting, nonce(dice));
    assert!(request.len() <= 56 && !awaited.is_proved(&request));
    let is_good = !alter(&mut request, dice) && heard == issued && nth == 0;
    let is_proof = matches!(Credential::decode(&request), Ok(Credential::Proof { .. }));
    let Some(reply) = issued.check(accepted, &request) else { return assert!(!is_good) };
    assert!(is_good && is_proof);

    let mut reply = reply.encode(greeting);
    let is_good = !alter(&mut reply, dice);
    reply.resize(dice.pick(&[196, 56, reply.len()]), 0);
    assert_eq!(awaited.is_proved(&reply), is_good);
    assert!(issued.check(accepted, &reply).is_none());
}

/// Any bytes behind a good start get nowhere where a secret or TLS is wanted.
fn strangers(secrets: &[Secret], dice: &mut Dice) {
    let start = [&b"verbring\x02\x02"[..], &[dice.pick(&[128, 7, 0])]].concat();
    let bytes = [&start[..dice.pick(&[0, 10, 11, 11])], dice.bytes(100)].concat();
    let mut side = match secrets {
        [] => Exchange::without_tls(dice.one_in(2)),
        [secret] => Exchange::claim(secret, Transport::Shm, None, nonce(dice)).0,
        _ => Exchange::listen(secrets, Transport::Shm, None),
    };
    let step = deliver(&bytes, &mut side, dice);
    // A fuzzer can copy a real claim from a comparison. By design that earns a challenge.
    let is_replay = |nonce: Nonce| {
        let claim = |secret| Exchange::claim(secret, Transport::Shm, None, nonce).1;
        secrets.iter().any(|secret| bytes.starts_with(&claim(secret)))
    };
    match step {
        None | Some(Step::Wait | Step::Refuse(_)) => {}
        Some(Step::Challenge) => assert!(side.claimed().is_some_and(is_replay), "a forged claim"),
        Some(step) => panic!("a stranger got as far as {step:?}"),
    }
    _ = (Credential::decode(&bytes), Challenge::decode(&bytes));
}
