//! Reactors that the application starts itself: a context on its own loop, or a runtime's threads.

use crate::client::{vr_client, write_stats};
use crate::config::{read_config, read_context_config, vr_config, vr_context_config};
use crate::error::{Failure, invalid, number, status};
use crate::handle::{create, get, handle, take};
use crate::signalled::Signalled;
use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;
use verbring::{Context, ContextHandle, Error, ErrorKind, Runtime};

/// One reactor, which the application drives. Its clients' rings do not drive it.
pub struct vr_context;
handle!(vr_context => Driven, tag 2);

pub(crate) struct Driven {
    /// Never waited for: it only notices a second thread, such as during `run_loop`.
    context: Mutex<Context>,
    handle: Signalled<ContextHandle>,
}

pub(crate) fn exclusive(context: Option<&vr_context>) -> Result<MutexGuard<'_, Context>, Failure> {
    let driven = get(context)?;
    match driven.context.try_lock() {
        Ok(context) => Ok(context),
        // After a panic it still has to be dropped.
        Err(TryLockError::Poisoned(context)) => Ok(context.into_inner()),
        Err(_) if driven.handle.is_inherited() => Err(Error::from(ErrorKind::Detached).into()),
        Err(_) => Err(invalid("another thread is using the context; stop its loop first")),
    }
}

fn take_context(context: Option<&mut vr_context>) -> Result<Context, Failure> {
    drop(exclusive(context.as_deref())?);
    get(context.as_deref())?.handle.settle();
    let driven = take(context.map_or(std::ptr::null_mut(), std::ptr::from_mut))?;
    Ok(driven.context.into_inner().unwrap_or_else(PoisonError::into_inner))
}

/// A null `config` means the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_context_new(
    config: *const vr_context_config,
    context: Option<&mut MaybeUninit<*mut vr_context>>,
) -> c_int {
    status(|| {
        create(context, || {
            // SAFETY: C passes a config or null.
            let context = Context::new(unsafe { read_context_config(config) }?)?;
            Ok(Driven { handle: Signalled::new(context.handle()), context: Mutex::new(context) })
        })
    })
}

/// Makes a client of this context. A null `config` means the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_context_attach(
    context: Option<&mut vr_context>,
    config: *const vr_config,
    client: Option<&mut MaybeUninit<*mut vr_client>>,
) -> c_int {
    status(|| {
        create(client, || {
            // SAFETY: C passes a config or null.
            Ok(exclusive(context.as_deref())?.attach(unsafe { read_config(config) }?)?)
        })
    })
}

/// Gives the reactor one turn, without waiting. Returns 1 if there was work, else 0.
#[unsafe(no_mangle)]
pub extern "C" fn vr_context_poll(context: Option<&mut vr_context>) -> c_int {
    number(|| Ok(exclusive(context.as_deref())?.poll().into()))
}

/// Returns 1 if it is now safe to sleep until the context's fd is readable. On 0, poll and arm
/// again.
#[unsafe(no_mangle)]
pub extern "C" fn vr_context_arm(context: Option<&mut vr_context>) -> c_int {
    number(|| Ok(exclusive(context.as_deref())?.arm().into()))
}

/// The one fd to watch for reading, level- or edge-triggered; it covers the timers too. Never
/// read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn vr_context_fd(context: Option<&mut vr_context>) -> c_int {
    number(|| Ok(exclusive(context.as_deref())?.as_fd().as_raw_fd()))
}

/// Drives the reactor until vr_context_stop_loop(). The context stays usable.
#[unsafe(no_mangle)]
pub extern "C" fn vr_context_run_loop(context: Option<&mut vr_context>) -> c_int {
    status(|| exclusive(context.as_deref()).map(|mut context| context.run_loop()))
}

/// Ends the present run of the loop, or else the next. Safe from any thread or signal handler,
/// whatever the context is doing. Once the loop has ended, its thread may drop the context at once.
#[unsafe(no_mangle)]
pub extern "C" fn vr_context_stop_loop(context: Option<&vr_context>) -> c_int {
    status(|| get(context).map(|driven| driven.handle.signal(ContextHandle::stop_loop)))
}

/// Makes the context's fd readable. Safe wherever vr_context_stop_loop() is. vr_context_poll() takes the
/// wake-up, and so does a vr_context_arm() that returns 0: after either, look for your own work again.
#[unsafe(no_mangle)]
pub extern "C" fn vr_context_wake(context: Option<&vr_context>) -> c_int {
    status(|| get(context).map(|driven| driven.handle.signal(ContextHandle::wake)))
}

/// As vr_client_stats(), for all the context's clients.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_context_stats(
    context: Option<&mut vr_context>,
    json: *mut c_char,
    size: usize,
) -> i64 {
    // SAFETY: C passes the array's size.
    number(|| unsafe { write_stats(&exclusive(context.as_deref())?.stats(), json, size) })
}

/// Lets operations finish and closes every connection, then drops the context, even on
/// VR_ERROR_TIMED_OUT.
#[unsafe(no_mangle)]
pub extern "C" fn vr_context_shutdown(context: Option<&mut vr_context>, timeout_ns: u64) -> c_int {
    status(|| Ok(take_context(context)?.shutdown(Duration::from_nanos(timeout_ns))?))
}

/// Stops at once; operations fail with VR_ERROR_DETACHED.
#[unsafe(no_mangle)]
pub extern "C" fn vr_context_drop(context: Option<&mut vr_context>) -> c_int {
    status(|| take_context(context).map(drop))
}

/// Reactors on pinned threads, one for each CPU.
pub struct vr_runtime;
handle!(vr_runtime => Runtime, tag 3);

/// A null `config` means the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_runtime_start(
    config: *const vr_context_config,
    runtime: Option<&mut MaybeUninit<*mut vr_runtime>>,
) -> c_int {
    // SAFETY: C passes a config or null.
    status(|| create(runtime, || Ok(Runtime::start(unsafe { read_context_config(config) }?)?)))
}

/// How many reactors there are.
#[unsafe(no_mangle)]
pub extern "C" fn vr_runtime_reactors(runtime: Option<&vr_runtime>) -> c_int {
    number(|| Ok(get(runtime)?.reactors() as c_int))
}

/// Makes a client of the reactor that has the fewest. A null `config` means the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_runtime_attach(
    runtime: Option<&vr_runtime>,
    config: *const vr_config,
    client: Option<&mut MaybeUninit<*mut vr_client>>,
) -> c_int {
    // SAFETY: C passes a config or null.
    status(|| create(client, || Ok(get(runtime)?.attach(unsafe { read_config(config) }?)?)))
}

/// Makes a client of one reactor, counted from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_runtime_attach_to(
    runtime: Option<&vr_runtime>,
    reactor: usize,
    config: *const vr_config,
    client: Option<&mut MaybeUninit<*mut vr_client>>,
) -> c_int {
    status(|| {
        // SAFETY: C passes a config or null.
        create(client, || Ok(get(runtime)?.attach_to(reactor, unsafe { read_config(config) }?)?))
    })
}

/// As vr_client_stats(), for all the runtime's reactors and clients.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vr_runtime_stats(
    runtime: Option<&vr_runtime>,
    json: *mut c_char,
    size: usize,
) -> i64 {
    // SAFETY: C passes the array's size.
    number(|| unsafe { write_stats(&get(runtime)?.stats()?, json, size) })
}

/// As vr_context_shutdown(), for every reactor.
#[unsafe(no_mangle)]
pub extern "C" fn vr_runtime_shutdown(runtime: *mut vr_runtime, timeout_ns: u64) -> c_int {
    status(|| Ok(take(runtime)?.shutdown(Duration::from_nanos(timeout_ns))?))
}

/// Stops the reactors at once; operations fail with VR_ERROR_DETACHED.
#[unsafe(no_mangle)]
pub extern "C" fn vr_runtime_drop(runtime: *mut vr_runtime) -> c_int {
    status(|| take(runtime).map(drop))
}
