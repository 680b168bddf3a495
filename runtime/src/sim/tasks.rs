//! Running Tokio's tasks and timers in a world.

use super::World;
use crate::sys::lock;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

/// The virtual time after which a run is taken to be stuck.
const LONGEST_RUN: Duration = Duration::from_secs(600);
/// Rounds of the tasks after a step that had work: one each for a ring's fd, its pump and whoever
/// that wakes. Otherwise the world would find itself idle, and skip ahead, while they had work.
const ROUNDS_AFTER_WORK: usize = 3;

/// The world, for the tasks that run in it.
#[derive(Clone)]
pub struct WorldHandle(Arc<Mutex<World>>);

impl WorldHandle {
    /// Adds hosts, attaches clients, injects faults or reads the time. Stepping is not up to `work`.
    pub fn with<T>(&self, work: impl FnOnce(&mut World) -> T) -> T {
        work(&mut lock(&self.0))
    }

    async fn step_for_ever(&self) {
        let start = self.with(|world| world.now());
        let mut before = start;
        while before - start < LONGEST_RUN {
            let (found_work, now) = self.with(|world| (world.step(), world.now()));
            // It lets the tasks run too.
            tokio::time::advance(now - std::mem::replace(&mut before, now)).await;
            for _ in 0..if found_work { ROUNDS_AFTER_WORK } else { 0 } {
                tokio::task::yield_now().await;
            }
        }
        let seed =
            self.with(|world| world.seed).map_or(String::new(), |it| format!(" of seed {it}"));
        panic!("the run{seed} has not ended after {LONGEST_RUN:?} of virtual time");
    }
}

impl World {
    /// Runs `main`, and all that it spawns, on a Tokio runtime of one thread whose timers keep virtual
    /// time, and steps the world meanwhile. Needs the cargo feature `nonblocking` too.
    ///
    /// The same seed gives the same run, for clients from [`Self::attach`], unless the tasks bring in
    /// chance of their own: real I/O, other threads, or a `select!` that is not `biased`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use verbring::nonblocking::{Channel, SharedRing};
    /// use verbring::sim::{Profile, World};
    /// use verbring::{Config, ErrorKind};
    ///
    /// let mut world = World::new(7);
    /// let host = world.add_host(Profile::Mlx5)?;
    /// let client = world.attach(host, Config::small())?;
    /// world.block_on(async |world| {
    ///     let channel = Channel::new(&SharedRing::new(&client)?, &format!("rdma://{host}:7000"));
    ///     let error = channel.call(b"anyone?", None).await.unwrap_err();
    ///     assert_eq!(error.kind(), ErrorKind::TimedOut);
    ///     assert!(world.with(|world| world.now()) >= Duration::from_secs(10));
    ///     Ok::<(), verbring::Error>(())
    /// })?;
    /// # Ok::<(), verbring::Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `main` has not ended after ten minutes of virtual time, or inside another runtime.
    pub fn block_on<T>(self, main: impl AsyncFnOnce(WorldHandle) -> T) -> T {
        let world = WorldHandle(Arc::new(Mutex::new(self)));
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().start_paused(true).build();
        runtime.expect("a Tokio runtime can be made").block_on(async {
            let (mut main, mut steps) = (pin!(main(world.clone())), pin!(world.step_for_ever()));
            poll_fn(|task| match main.as_mut().poll(task) {
                Poll::Pending => steps.as_mut().poll(task).map(|()| unreachable!("it never ends")),
                ended => ended,
            })
            .await
        })
    }
}
