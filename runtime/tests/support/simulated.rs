//! What only a simulated setup can do.

use super::ground::Ground;
use super::{End, Net};
use std::cell::RefMut;
use std::net::IpAddr;
use verbring::Config;
use verbring::sim::{Activity, Fault, Objects, Profile, World};

impl Net {
    pub fn world(&self) -> RefMut<'_, World> {
        RefMut::map(self.ground.borrow_mut(), Ground::world)
    }

    /// An end on a host with that profile, which later ends have too.
    pub fn end_on(&self, profile: Profile, tune: impl FnOnce(&mut Config)) -> End<'_> {
        self.ground.borrow_mut().world.as_mut().expect("the setup is simulated").1 = profile;
        self.end_with(tune)
    }
}

impl End<'_> {
    pub fn host(&self) -> IpAddr {
        self.station.host
    }

    pub fn inject(&self, fault: Fault) {
        self.net.world().inject(self.host(), fault).unwrap();
    }

    pub fn objects(&self) -> Objects {
        self.net.world().objects(self.host())
    }

    pub fn activity(&self) -> Activity {
        self.net.world().activity(self.host())
    }
}
