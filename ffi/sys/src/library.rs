//! The libraries' functions, found at run time.

use crate::generated::{prototypes, types::*};
use libc::sockaddr;
use std::ffi::OsStr;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

/// Why rdma-core could not be opened, in the dynamic loader's words.
#[derive(Clone, Debug)]
pub struct OpenError(String);

impl fmt::Display for OpenError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for OpenError {}

/// A library that is never closed: providers keep state and exit handlers in it.
struct SharedObject(NonNull<c_void>);

impl SharedObject {
    fn open(name: &CStr) -> Result<Self, OpenError> {
        // SAFETY: a valid string; rdma-core's initialisers ask nothing of their caller.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        NonNull::new(handle).map(Self).ok_or_else(loader_error)
    }

    /// Asks for the version first, since an unversioned look-up may find an older ABI.
    #[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
    fn find(&self, name: &str, version: &str) -> Result<NonNull<c_void>, OpenError> {
        let text = |text: &str| CStr::from_bytes_with_nul(text.as_bytes()).unwrap().as_ptr();
        #[cfg(target_env = "gnu")]
        {
            // SAFETY: an open handle and valid strings.
            let found = unsafe { libc::dlvsym(self.0.as_ptr(), text(name), text(version)) };
            if let Some(found) = NonNull::new(found) {
                return Ok(found);
            }
        }
        // SAFETY: an open handle and a valid string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), text(name)) }).ok_or_else(loader_error)
    }
}

impl Library {
    /// The file that libibverbs was loaded from, with links followed. Its name ends in the release of rdma-core.
    pub fn path(&self) -> Option<PathBuf> {
        let mut found = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: a result that is not 0 has filled it in, and the library is never closed.
        let name = unsafe {
            (libc::dladdr(self.ibv_query_device as *const c_void, found.as_mut_ptr()) != 0)
                .then(|| CStr::from_ptr(found.assume_init().dli_fname))
        };
        std::fs::canonicalize(OsStr::from_bytes(name?.to_bytes())).ok()
    }
}

fn loader_error() -> OpenError {
    // SAFETY: the message is this thread's, and is copied before the loader is called again.
    let message = unsafe { libc::dlerror().as_ref().map(|first| CStr::from_ptr(first)) };
    OpenError(message.map_or("a symbol is missing".into(), |text| text.to_string_lossy().into()))
}

macro_rules! functions {
    (
        required { $($name:ident @ $version:literal ($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($newer:ident @ $since:literal ($($input:ty),*) -> $output:ty;)* }
    ) => {
        /// The functions of libibverbs and librdmacm, each described by its manual page.
        /// Those that old releases lack are options.
        #[allow(missing_docs)]
        #[non_exhaustive]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($input),*) -> $output>,)*
        }

        // Holds each signature to the header's. An unused constant links nothing.
        const _: Library =
            Library { $($name: prototypes::$name,)* $($newer: Some(prototypes::$newer),)* };

        impl Library {
            /// Opens both libraries, for the life of the process.
            #[allow(clippy::missing_transmute_annotations)]
            pub fn open() -> Result<Self, OpenError> {
                let verbs = SharedObject::open(c"libibverbs.so.1")?;
                let manager = SharedObject::open(c"librdmacm.so.1")?;
                let find = |name: &str, version| {
                    if name.starts_with("ibv_") { &verbs } else { &manager }.find(name, version)
                };
                // SAFETY: each symbol is the function that the header declares under its name.
                unsafe {
                    Ok(Self {
                        $($name: std::mem::transmute(
                            find(concat!(stringify!($name), "\0"), concat!($version, "\0"))?,
                        ),)*
                        $($newer: std::mem::transmute(
                            find(concat!(stringify!($newer), "\0"), concat!($since, "\0")).ok(),
                        ),)*
                    })
                }
            }
        }
    };
}

// `scripts/bindings` takes its list of functions from here.
functions! {
    required {
        ibv_fork_init @ "IBVERBS_1.1" () -> c_int;
        ibv_get_device_name @ "IBVERBS_1.1" (*mut ibv_device) -> *const c_char;
        ibv_query_device @ "IBVERBS_1.1" (*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port @ "IBVERBS_1.1" (*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
        ibv_get_async_event @ "IBVERBS_1.1" (*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event @ "IBVERBS_1.1" (*mut ibv_async_event);
        ibv_alloc_pd @ "IBVERBS_1.1" (*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd @ "IBVERBS_1.1" (*mut ibv_pd) -> c_int;
        ibv_reg_mr @ "IBVERBS_1.1" (*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr @ "IBVERBS_1.1" (*mut ibv_mr) -> c_int;
        ibv_create_comp_channel @ "IBVERBS_1.0" (*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel @ "IBVERBS_1.0" (*mut ibv_comp_channel) -> c_int;
        ibv_create_cq @ "IBVERBS_1.1"
            (*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq @ "IBVERBS_1.1" (*mut ibv_cq) -> c_int;
        ibv_get_cq_event @ "IBVERBS_1.1"
            (*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events @ "IBVERBS_1.1" (*mut ibv_cq, c_uint);
        ibv_create_srq @ "IBVERBS_1.1" (*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        ibv_destroy_srq @ "IBVERBS_1.1" (*mut ibv_srq) -> c_int;
        ibv_modify_qp @ "IBVERBS_1.1" (*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        rdma_create_event_channel @ "RDMACM_1.0" () -> *mut rdma_event_channel;
        rdma_destroy_event_channel @ "RDMACM_1.0" (*mut rdma_event_channel);
        rdma_get_cm_event @ "RDMACM_1.0" (*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        rdma_ack_cm_event @ "RDMACM_1.0" (*mut rdma_cm_event) -> c_int;
        rdma_create_id @ "RDMACM_1.0"
            (*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
        rdma_destroy_id @ "RDMACM_1.0" (*mut rdma_cm_id) -> c_int;
        rdma_set_option @ "RDMACM_1.0" (*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        rdma_bind_addr @ "RDMACM_1.0" (*mut rdma_cm_id, *mut sockaddr) -> c_int;
        rdma_listen @ "RDMACM_1.0" (*mut rdma_cm_id, c_int) -> c_int;
        rdma_resolve_addr @ "RDMACM_1.0"
            (*mut rdma_cm_id, *mut sockaddr, *mut sockaddr, c_int) -> c_int;
        rdma_resolve_route @ "RDMACM_1.0" (*mut rdma_cm_id, c_int) -> c_int;
        rdma_create_qp @ "RDMACM_1.0" (*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
        rdma_destroy_qp @ "RDMACM_1.0" (*mut rdma_cm_id);
        rdma_connect @ "RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_accept @ "RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_reject @ "RDMACM_1.0" (*mut rdma_cm_id, *const c_void, u8) -> c_int;
        rdma_notify @ "RDMACM_1.0" (*mut rdma_cm_id, ibv_event_type) -> c_int;
        rdma_disconnect @ "RDMACM_1.0" (*mut rdma_cm_id) -> c_int;
    }
    optional {
        ibv_reg_mr_iova2 @ "IBVERBS_1.8"
            (*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_reg_dmabuf_mr @ "IBVERBS_1.12"
            (*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        ibv_query_ece @ "IBVERBS_1.10" (*mut ibv_qp, *mut ibv_ece) -> c_int;
        ibv_is_fork_initialized @ "IBVERBS_1.13" () -> ibv_fork_status;
    }
}
