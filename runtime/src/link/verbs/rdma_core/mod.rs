//! The device interface over libibverbs and librdmacm.

mod address;
mod events;
mod interfaces;
mod provider;
mod queues;
mod quirks;

pub(crate) use queues::RdmaQueues;

use super::device::*;
use crate::error::{Error, ErrorKind};
use crate::memory::Mapping;
use crate::sys::{Maker, ParentFd};
use address::{addresses_of, as_sockaddr};
use events::Inbox;
use quirks::Release;
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{FdFlags, fcntl_setfd};
use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io::{self, Result};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use verbring_sys::*;

type Destructor<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// A device on which this provider has protection domains.
struct OpenDevice {
    domains: usize,
    /// An id that is bound to the device and does nothing. librdmacm closes a removed device
    /// when its last id goes, which would free it under our queues.
    anchor: Endpoint,
    /// Whether its asynchronous events are still being read.
    watched: bool,
}

/// Its handles are the libraries' pointers.
pub(super) struct RdmaCore {
    library: &'static Library,
    release: Option<Release>,
    channel: *mut rdma_event_channel,
    /// The channel's, which holds its ids' ports, and so is kept from forked children.
    channel_fd: ParentFd,
    /// An epoll set of the channel, the devices' asynchronous events, `wake` and `changes`.
    ready: Arc<OwnedFd>,
    wake: Arc<OwnedFd>,
    /// News of the interfaces, once a listener needs it.
    changes: Option<OwnedFd>,
    inbox: Arc<Inbox>,
    /// Every object that exists, so that a stale handle never reaches C.
    objects: BTreeMap<usize, TypeId>,
    devices: BTreeMap<Device, OpenDevice>,
    registered: BTreeMap<Region, Arc<Mapping>>,
}

// SAFETY: rdma-core's objects are not tied to a thread.
unsafe impl Send for RdmaCore {}

impl RdmaCore {
    pub(super) fn open() -> crate::Result<Self> {
        let &(ref library, release) = library()?;
        // librdmacm keeps each device open for good, and would give a child its parent's context.
        static OPENER: OnceLock<Maker> = OnceLock::new();
        if OPENER.get().is_some_and(|opener| opener.has_forked()) {
            let detail = "a forked child cannot use RDMA once its parent has; fork first, or exec";
            return Err(Error::new(ErrorKind::Unavailable, detail));
        }
        let failed = |cause: io::Error| Error::system("open rdma_cm", cause);
        let ready =
            epoll::create(epoll::CreateFlags::CLOEXEC).map_err(|cause| failed(cause.into()))?;
        let wake = Arc::new(event_fd().map_err(failed)?);
        // SAFETY: takes no argument.
        let channel = made(unsafe { (library.rdma_create_event_channel)() }).map_err(|cause| {
            if !matches!(cause.raw_os_error(), Some(libc::ENODEV | libc::ENOENT | libc::ENOSYS)) {
                return failed(cause);
            }
            let detail = "this host has no RDMA device; load its driver and rdma_ucm and install \
                          ibverbs-providers, or use shm:// or tcp://";
            Error::new(ErrorKind::Unavailable, detail)
        })?;
        OPENER.get_or_init(Maker::this_process);
        // SAFETY: the channel is alive, and `drop` keeps the library from closing its fd.
        let channel_fd = unsafe {
            let fd = ParentFd::from(OwnedFd::from_raw_fd((*channel).fd));
            (*channel).fd = fd.as_raw_fd();
            fd
        };
        let this = Self {
            library,
            release,
            channel,
            channel_fd,
            ready: Arc::new(ready),
            inbox: Inbox::new(waker(&wake)),
            wake,
            changes: None,
            objects: BTreeMap::new(),
            devices: BTreeMap::new(),
            registered: BTreeMap::new(),
        };
        this.watch(this.channel_fd.as_fd()).map_err(failed)?;
        this.watch(this.wake.as_fd()).map_err(failed)?;
        Ok(this)
    }

    fn watch(&self, fd: BorrowedFd<'_>) -> Result<()> {
        prepare_fd(fd)?;
        Ok(epoll::add(&self.ready, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?)
    }

    /// Records a new object, or the reason why there is none, and returns its handle.
    fn keep<T: 'static>(&mut self, object: *mut T) -> Result<usize> {
        let handle = made(object)? as usize;
        self.objects.insert(handle, TypeId::of::<T>());
        self.inbox.forget(handle);
        Ok(handle)
    }

    fn live<T: 'static>(&self, handle: usize) -> *mut T {
        assert_eq!(self.objects.get(&handle), Some(&TypeId::of::<T>()), "a stale verbs handle");
        handle as *mut T
    }

    /// Returns whether it could. A device that is being removed refuses everything.
    fn try_destroy<T: 'static>(&mut self, handle: usize, how: Destructor<T>) -> bool {
        // SAFETY: the object is alive, is forgotten here, and has no unacknowledged event of ours.
        let status = unsafe { how(self.live(handle)) };
        self.objects.remove(&handle);
        if status != 0 {
            tracing::debug!(status, object = std::any::type_name::<T>(), "not destroyed");
        }
        status == 0
    }

    fn destroy<T: 'static>(&mut self, handle: usize, how: Destructor<T>) {
        self.try_destroy(handle, how);
    }

    fn id(&self, endpoint: Endpoint) -> *mut rdma_cm_id {
        self.live(endpoint.0)
    }

    /// A new id, unless `set_up` fails on it.
    fn new_endpoint(
        &mut self,
        set_up: impl FnOnce(*mut rdma_cm_id) -> Result<()>,
    ) -> Result<Endpoint> {
        let mut id = null_mut();
        // SAFETY: the channel is alive.
        check(unsafe {
            (self.library.rdma_create_id)(self.channel, &mut id, null_mut(), RDMA_PS_TCP)
        })?;
        let endpoint = Endpoint(self.keep(id)?);
        set_up(id).inspect_err(|_| self.destroy_endpoint(endpoint))?;
        Ok(endpoint)
    }

    fn bind(&mut self, address: SocketAddr) -> Result<Endpoint> {
        let (library, address) = (self.library, address.into());
        // SAFETY: a new id, an option that takes an int, and a valid address.
        self.new_endpoint(|id| unsafe {
            // Otherwise `[::]` would take its port on IPv4 addresses too.
            set_option::<c_int>(library, id, RDMA_OPTION_ID_AFONLY, 1)?;
            check((library.rdma_bind_addr)(id, as_sockaddr(&address)))
        })
    }

    fn watch_interfaces(&mut self) -> Result<()> {
        if self.changes.is_none() {
            let socket = interfaces::subscribe()?;
            self.watch(socket.as_fd())?;
            self.changes = Some(socket);
        }
        Ok(())
    }

    fn set_byte_option(&self, endpoint: Endpoint, option: u32, value: u8) -> Result<()> {
        // SAFETY: a live id, and an option that takes one byte.
        unsafe { set_option(self.library, self.id(endpoint), option, value) }
    }

    /// A new id on the device, by the address of one that is there already.
    fn anchor_on(&mut self, context: *mut ibv_context) -> Result<Endpoint> {
        let ids = self.objects.iter().filter(|(_, kind)| **kind == TypeId::of::<rdma_cm_id>());
        let locals = ids.map(|(&handle, _)| handle as *mut rdma_cm_id).filter_map(|id| {
            // SAFETY: the id is alive.
            unsafe { addresses_of(id)[0].filter(|_| (*id).verbs == context) }
        });
        let mut failure = io::Error::from_raw_os_error(libc::ENODEV);
        // Some of those addresses may have moved since.
        for mut local in locals.collect::<Vec<_>>() {
            local.set_port(0);
            // SAFETY: the id is alive. On a loopback address it has no device.
            let is_there =
                |id: *mut rdma_cm_id| local.ip().is_loopback() || unsafe { (*id).verbs } == context;
            match self.bind(local) {
                Ok(anchor) if is_there(self.id(anchor)) => return Ok(anchor),
                Ok(elsewhere) => self.destroy_endpoint(elsewhere),
                Err(cause) => failure = cause,
            }
        }
        Err(failure)
    }

    /// Counts one more domain on a device that some endpoint is bound to.
    fn hold_device(&mut self, device: Device) -> Result<*mut ibv_context> {
        let context = device.0 as *mut ibv_context;
        if let Some(open) = self.devices.get_mut(&device) {
            open.domains += 1;
            return Ok(context);
        }
        let anchor = self.anchor_on(context)?;
        // SAFETY: an id keeps the context open.
        let events = unsafe { BorrowedFd::borrow_raw((*context).async_fd) };
        self.watch(events).inspect_err(|_| self.destroy_endpoint(anchor))?;
        self.devices.insert(device, OpenDevice { domains: 1, anchor, watched: true });
        Ok(context)
    }

    fn release_device(&mut self, device: Device) {
        let Some(open) = self.devices.get_mut(&device) else { return };
        open.domains -= 1;
        if open.domains == 0 {
            let anchor = open.anchor;
            self.unwatch(device);
            self.devices.remove(&device);
            self.destroy_endpoint(anchor);
        }
    }

    fn unwatch(&mut self, device: Device) {
        // SAFETY: the anchor keeps the context open.
        let events = unsafe { BorrowedFd::borrow_raw((*self.context(device)).async_fd) };
        _ = epoll::delete(&self.ready, events);
        self.devices.entry(device).and_modify(|open| open.watched = false);
    }

    fn context(&self, device: Device) -> *mut ibv_context {
        assert!(self.devices.contains_key(&device), "the device has no protection domain");
        device.0 as *mut ibv_context
    }

    fn next_cm_event(&mut self) -> Option<Event> {
        // SAFETY: the channel is alive.
        let event = unsafe { events::next_cm_event(self.library, self.channel) }?;
        match event {
            Event::Request { endpoint, .. } => _ = self.keep(endpoint.0 as *mut rdma_cm_id),
            Event::Established { endpoint, .. } => self.shorten_rnr_wait(endpoint),
            Event::DeviceRemoved(endpoint) => {
                if let Some((&device, _)) =
                    self.devices.iter().find(|(_, open)| open.anchor == endpoint)
                {
                    return Some(Event::DeviceFailed(device));
                }
            }
            _ => {}
        }
        Some(event)
    }

    fn next_async_event(&mut self) -> Option<Event> {
        let gone = self.devices.iter().find(|(device, open)| {
            // SAFETY: the anchor keeps the context open.
            open.watched
                && unsafe { events::collect_async(self.library, device.0 as *mut _) }.is_err()
        });
        if let Some((&device, _)) = gone {
            self.unwatch(device);
            return Some(Event::DeviceFailed(device));
        }
        let ours = |at| self.objects.contains_key(&at) || self.devices.contains_key(&Device(at));
        self.inbox.next(ours)
    }

    /// Credits keep honest peers from an RNR, but one that overspends can empty an SRQ for a
    /// moment, and rdma_cm would make the others wait 655 ms for that.
    fn shorten_rnr_wait(&self, endpoint: Endpoint) {
        const UNDER_A_MILLISECOND: u8 = 12;
        let mut wish = ibv_qp_attr { min_rnr_timer: UNDER_A_MILLISECOND, ..Default::default() };
        // SAFETY: the id is alive, and so is its queue pair if it has one.
        unsafe {
            let qp = (*self.id(endpoint)).qp;
            if !qp.is_null() && !(*qp).srq.is_null() {
                (self.library.ibv_modify_qp)(qp, &mut wish, IBV_QP_MIN_RNR_TIMER as c_int);
            }
        }
    }
}

impl Drop for RdmaCore {
    fn drop(&mut self) {
        // SAFETY: the channel is alive, and nothing uses it after this.
        unsafe {
            (*self.channel).fd = -1;
            (self.library.rdma_destroy_event_channel)(self.channel)
        }
    }
}

/// The release is read at once, since an upgrade changes the files but not the code that is loaded.
fn library() -> crate::Result<&'static (Library, Option<Release>)> {
    type Opened = std::result::Result<(Library, Option<Release>), OpenError>;
    static LIBRARY: OnceLock<Opened> = OnceLock::new();
    let opened = LIBRARY.get_or_init(|| {
        let library = Library::open().inspect(protect_from_fork)?;
        let release = quirks::release_of(&library);
        Ok((library, release))
    });
    opened.as_ref().map_err(|cause| {
        let remedy =
            "install libibverbs1, librdmacm1 and ibverbs-providers, or use shm:// or tcp://";
        Error::new(
            ErrorKind::Unavailable,
            format_args!("cannot open rdma-core ({cause}); {remedy}"),
        )
    })
}

/// Our own mappings are never inherited, but before Linux 5.13 a fork could also take the
/// provider's queues away from the NIC.
fn protect_from_fork(library: &Library) {
    // SAFETY: neither takes an argument, and `ibv_fork_init` refuses if it comes too late.
    unsafe {
        let status = library.ibv_is_fork_initialized.map_or(IBV_FORK_DISABLED, |ask| ask());
        if status == IBV_FORK_DISABLED && (library.ibv_fork_init)() != 0 {
            tracing::warn!("verbs were in use already, so fork is unsafe; set RDMAV_FORK_SAFE=1");
        }
    }
}

fn event_fd() -> Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

fn waker(wake: &Arc<OwnedFd>) -> Box<dyn Fn() + Send + Sync> {
    let wake = Arc::clone(wake);
    // The only error is a full counter, which is readable anyway.
    Box::new(move || _ = rustix::io::write(&wake, &1_u64.to_ne_bytes()))
}

fn prepare_fd(fd: BorrowedFd<'_>) -> Result<RawFd> {
    fcntl_setfl(fd, fcntl_getfl(fd)? | OFlags::NONBLOCK)?;
    fcntl_setfd(fd, FdFlags::CLOEXEC)?;
    Ok(std::os::fd::AsRawFd::as_raw_fd(&fd))
}

/// # Safety
///
/// The id must be alive, and `T` the option's type.
unsafe fn set_option<T>(
    library: &Library,
    id: *mut rdma_cm_id,
    option: u32,
    mut value: T,
) -> Result<()> {
    let (level, value) = (RDMA_OPTION_ID as c_int, (&raw mut value).cast());
    // SAFETY: the caller's promises; the value is copied during the call.
    check(unsafe { (library.rdma_set_option)(id, level, option as c_int, value, size_of::<T>()) })
}

/// For calls that return -1 and set errno.
fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// For calls that return an errno, which some providers negate.
#[inline]
fn errno_of(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.saturating_abs())) }
}

/// For calls that return null and set errno.
fn made<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}
