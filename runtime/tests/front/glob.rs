//! The cargo feature `tokio` would hide that crate here, so `scripts/checks/glob` builds this without.

use tokio::sync::oneshot;
use verbring::*;

#[tokio::test]
async fn a_glob_import_leaves_tokio_alone() {
    let client = Client::attach(Mode::Embedded, Config::small()).unwrap();
    let (ring, (sender, receiver)) =
        (nonblocking::SharedRing::new(&client).unwrap(), oneshot::channel());
    tokio::spawn(async move { sender.send(ring.alloc(5).await) });
    assert_eq!(receiver.await.unwrap().unwrap().len(), 5);
}
