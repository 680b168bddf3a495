//! The same nodes on simulated NICs and default settings, through a restart and a lost link.

use super::*;
use tokio::time::sleep;
use verbring::sim::{Fault, Profile, World};

const MILLISECOND: Duration = Duration::from_millis(1);

/// Each write's key and version, whether it succeeded, and when it ended.
fn run(seed: u64) -> Result<Vec<(u64, u64, bool, Duration)>> {
    World::new(seed).block_on(async |world| {
        let boot = || -> Result<_> {
            let host = world.with(|world| world.add_host(Profile::Mlx5))?;
            let client = world.with(|world| world.attach(host, Config::default()))?;
            Ok((host, SharedRing::new(&client)?, format!("rdma://{host}:7000")))
        };
        let [(_, caller, _), hosts @ ..] = [boot()?, boot()?, boot()?, boot()?];
        for (place, (_, ring, address)) in hosts.clone().into_iter().enumerate() {
            let node = Node::new(&ring, hosts.get(place + 1).map(|next| next.2.as_str()));
            let bind = async move || Server::bind(&ring, &address).await.unwrap();
            tokio::spawn(async move {
                let restart = sleep(MILLISECOND * (20 + 40 * place as u32));
                node.clone().serve(bind.clone()().await, restart).await.unwrap();
                node.serve(bind().await, std::future::pending::<()>()).await
            });
        }
        let to = |place: usize| Channel::new(&caller, &hosts[place].2);
        let (head, mut writers) = (to(0).with_timeout(300 * MILLISECOND), JoinSet::new());
        for key in 0..8 {
            let head = head.clone();
            writers.spawn(async move {
                let mut writes = Vec::new();
                for version in 1..=60 {
                    let is_done = write(&head, key, version, &sample(key, version)).await.is_ok();
                    writes.push((key, version, is_done, head.ring().client().now()));
                    sleep(15 * MILLISECOND).await;
                }
                writes
            });
        }
        for fault in [Fault::LinkDown, Fault::LinkUp] {
            sleep(700 * MILLISECOND).await;
            world.with(|world| world.inject(hosts[1].0, fault))?;
        }
        let writes = writers.join_all().await.concat();
        for node in [0, 1, 2].map(to) {
            for &(key, version, ..) in writes.iter().filter(|write| write.2) {
                let (stored, value) = read(&node, key).await?;
                assert!(stored >= version && value == sample(key, stored), "seed {seed}");
            }
        }
        Ok(writes)
    })
}

#[test]
fn every_node_keeps_what_succeeded_and_a_seed_replays() {
    let runs = [1, 2, 1].map(|seed| run(seed).unwrap());
    assert!(runs[0] == runs[2] && runs[0] != runs[1]);
    for writes in runs {
        let failed = Vec::from_iter(writes.iter().filter(|write| !write.2));
        // The restarts cost nothing, and the chain is whole again after the link's outage.
        assert!(!failed.is_empty() && failed.iter().all(|write| write.3 > 700 * MILLISECOND));
        assert!(failed.iter().all(|write| write.1 < 60), "{failed:?}");
    }
}
