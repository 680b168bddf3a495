//! Writes, kills, damage and restarts at random, against a model of the disk.
//!
//! `BLOCKSTORE_SEEDS=100..200` runs other seeds. A seed fixes the steps, though not their timing.

use crate::client::*;
use crate::cluster::{Cluster, Link, eventually, flip_bit, open_file};
use crate::{BLOCK, OBJECT};
use fastrand::Rng;
use rustix::process::Signal;
use std::fs;

/// The part of the disk that is used lies across the border of two objects.
const BLOCKS: u64 = 16;
const START: u64 = OBJECT - BLOCKS / 2 * BLOCK;
const LEN: u64 = BLOCKS * BLOCK;
const FLAGS: &str = "--size 8M --timeout 500ms";
const ROUNDS: usize = 5;

/// For each block, all that it may hold.
struct Model(Vec<Vec<Vec<u8>>>);

impl Model {
    fn write(&mut self, at: u64, data: &[u8], is_acknowledged: bool) {
        for (start, options) in (0..).step_by(BLOCK as usize).zip(&mut self.0) {
            let (from, to) = (at.max(start), (at + data.len() as u64).min(start + BLOCK));
            if from < to {
                let part = &data[(from - at) as usize..(to - at) as usize];
                let old = if is_acknowledged { Vec::new() } else { options.clone() };
                for option in options.iter_mut() {
                    option[(from - start) as usize..][..part.len()].copy_from_slice(part);
                }
                options.extend(old);
                options.sort_unstable();
                options.dedup();
            }
        }
    }

    /// What has been read once is all that the block may hold from then on.
    fn read(&mut self, data: &[u8]) {
        for (block, (found, options)) in data.chunks(BLOCK as usize).zip(&mut self.0).enumerate() {
            options.retain(|option| option == found);
            assert!(!options.is_empty(), "block {block} is wrong, or has changed");
        }
    }
}

struct Run {
    cluster: Cluster,
    nbd: Nbd,
    model: Model,
    random: Rng,
}

impl Run {
    /// Sends writes that may overlap, with `fault` among them.
    fn write(&mut self, fault: impl FnOnce(&mut Cluster), then: impl FnOnce(&mut Cluster)) {
        let (mut writes, mut fault, strike) = (Vec::new(), Some(fault), self.random.usize(..6));
        for nth in 0..6 {
            fault.take_if(|_| nth == strike).into_iter().for_each(|it| it(&mut self.cluster));
            // A write to part of a block has to read first, and might never leave the gateway.
            let grains = if nth == strike { &[BLOCK][..] } else { &[1, 512, BLOCK, BLOCK] };
            let grain = grains[self.random.usize(..grains.len())];
            let at = self.random.u64(..LEN) / grain * grain;
            let len = self.random.u64(1..3 * BLOCK).next_multiple_of(grain).min(LEN - at);
            let mut data = vec![0; len as usize];
            let cookie = match self.random.u8(..8) {
                0 => self.nbd.send(TRIM, 0, START + at, len),
                1 => self.nbd.send(WRITE_ZEROES, NO_HOLE, START + at, len),
                kind => {
                    self.random.fill(&mut data);
                    self.nbd.send_write(u16::from(kind == 2) * FUA, START + at, &data)
                }
            };
            writes.push((cookie, at, data));
        }
        then(&mut self.cluster);
        let replies: Vec<_> = match self.cluster.gateway {
            Some(_) => writes.iter().map(|_| self.nbd.receive()).collect(),
            None => Vec::new(),
        };
        for (cookie, at, data) in writes {
            self.model.write(at, &data, replies.contains(&(cookie, Ok(vec![]))));
        }
    }

    fn ensure_gateway(&mut self) {
        if self.cluster.gateway.is_none() {
            self.nbd = self.cluster.open(FLAGS);
        }
    }

    /// The timeout is short so that writes fail soon, and a busy machine can miss it. So a read
    /// may fail for a while, but it may never be wrong.
    fn check(&mut self) {
        self.ensure_gateway();
        eventually("a read to work", || {
            self.nbd.read(START, LEN).map(|data| self.model.read(&data)).is_ok()
        });
    }

    fn crash(&mut self, node: usize) {
        let other = (node + 1) % 3;
        let freeze = |cluster: &mut Cluster| cluster.signal(node, Signal::STOP);
        let kill = |cluster: &mut Cluster| cluster.nodes[node] = None;
        // Time for a write to reach the nodes that are not frozen, or not.
        let pause = std::time::Duration::from_micros(self.random.u64(..60_000));
        let kill_all = |cluster: &mut Cluster| {
            std::thread::sleep(pause);
            cluster.kill_all();
        };
        match self.random.u8(..8) {
            0 => self.write(kill, Cluster::start_nodes),
            1 => self.write(|_| (), |cluster| cluster.gateway = None),
            2 => self.write(freeze, kill_all),
            3..=5 => {
                let freeze_two = |cluster: &mut Cluster| {
                    freeze(cluster);
                    cluster.signal(other, Signal::STOP);
                };
                self.write(freeze_two, kill_all);
            }
            6 => {
                self.write(freeze, |_| ());
                kill(&mut self.cluster);
            }
            _ => {
                self.write(freeze, |_| ());
                self.cluster.signal(node, Signal::CONT);
            }
        }
    }

    fn damage(&mut self, node: usize) {
        let at = START + self.random.u64(..LEN);
        let cluster = &mut self.cluster;
        let (object, tags) = (cluster.object_file(node, at / OBJECT), cluster.file(node, "tags"));
        for at in [self.random.u64(START..OBJECT), self.random.u64(OBJECT..START + LEN)] {
            flip_bit(&cluster.object_file(node, at / OBJECT), at % OBJECT);
        }
        match self.random.u8(..8) {
            0 => drop(fs::remove_file(object)),
            1 => open_file(&object).set_len(at % OBJECT).unwrap(),
            2 | 3 => {}
            4 => flip_bit(&tags, at / BLOCK * 32 + self.random.u64(..32)),
            5 => open_file(&tags).set_len(at / BLOCK * 32).unwrap(),
            6 => cluster.restore(node),
            _ => {
                cluster.nodes[node] = None;
                cluster.empty(node);
            }
        }
    }

    /// Reads with each of some nodes missing in turn, through the same gateway or a new one.
    fn check_without(&mut self, missing: &[usize]) {
        for &node in missing {
            self.cluster.start_nodes();
            self.cluster.nodes[node] = None;
            self.cluster.gateway.take_if(|_| self.random.u8(..3) == 0);
            self.check();
        }
    }

    fn round(&mut self) {
        let (crashed, damaged) = (self.random.usize(..3), self.random.usize(..3));
        self.ensure_gateway();
        self.write(|_| (), |_| ());
        self.check();
        self.crash(crashed);
        // The third is the only one to have a write that two frozen nodes have missed.
        match self.random.u8(..4) {
            0 => {}
            1 => self.check_without(&[crashed, (crashed + 1) % 3]),
            _ => self.check_without(&[(crashed + 2) % 3, crashed]),
        }
        // One node is damaged at a time, and a scrub ends that before another is.
        self.damage(damaged);
        self.cluster.start_nodes();
        self.check();
        self.write(|_| (), |_| ());
        self.check_without(&[damaged]);
        self.cluster.kill_all();
        if self.random.bool() && self.cluster.file(crashed, "tags").exists() {
            self.cluster.back_up(crashed);
        }
        self.cluster.start_nodes();
        let (is_clean, said) = self.cluster.scrub();
        assert!(is_clean, "{said}");
    }
}

fn run(seed: u64) {
    println!("seed {seed}");
    let mut cluster = Cluster::in_memory([Link::Shm, Link::Tcp][seed as usize % 2], 3);
    let nbd = cluster.create(FLAGS);
    eventually("a write to work", || cluster.client().write(START, &[0; LEN as usize]).is_ok());
    (0..3).for_each(|node| cluster.back_up(node));
    let model = Model(vec![vec![vec![0; BLOCK as usize]]; BLOCKS as usize]);
    let mut run = Run { cluster, nbd, model, random: Rng::with_seed(seed) };
    (0..ROUNDS).for_each(|_| run.round());
    run.check();
}

#[test]
fn no_byte_is_wrong_or_changes() {
    let seeds = std::env::var("BLOCKSTORE_SEEDS").unwrap_or("1..2".into());
    let (from, to) = seeds.split_once("..").expect("a range such as 100..200");
    (from.parse().unwrap()..to.parse().unwrap()).for_each(run);
}
