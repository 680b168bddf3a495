//! The committed bindings against this host's rdma-core.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;
use verbring_sys::*;

/// Each type's size and alignment, and its fields' offsets, as C expressions with Rust's values.
/// A field inside an anonymous union is written `path as name_in_c`.
macro_rules! layouts {
    ($($name:ident { $($($field:ident).+ $(as $in_c:literal)?),* })*) => {{
        let mut facts = Vec::new();
        $(
            let name = stringify!($name);
            facts.push((format!("sizeof(struct {name})"), size_of::<$name>()));
            facts.push((format!("_Alignof(struct {name})"), align_of::<$name>()));
            $(
                let field = [$($in_c,)? stringify!($($field).+)][0];
                facts.push((format!("offsetof(struct {name}, {field})"), offset_of!($name, $($field).+)));
            )*
        )*
        facts
    }};
}

#[test]
#[ignore = "needs cc, libibverbs-dev and librdmacm-dev"]
fn layouts_match_the_c_headers() {
    let facts = layouts! {
        ibv_context { device, ops, async_fd, num_comp_vectors, abi_compat }
        ibv_context_ops {
            alloc_mw, dealloc_mw, poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv
        }
        ibv_device { transport_type }
        ibv_device_attr {
            max_qp_wr, device_cap_flags, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, max_mw,
            max_srq, max_srq_wr
        }
        ibv_port_attr { max_msg_sz }
        ibv_async_event { element, event_type }
        ibv_pd { context }
        ibv_mr { lkey, rkey }
        ibv_mw { context, rkey }
        ibv_mw_bind_info { mr, addr, length, mw_access_flags }
        ibv_comp_channel { fd }
        ibv_cq { context, channel, async_events_completed }
        ibv_srq { context, events_completed }
        ibv_srq_init_attr { attr.max_wr, attr.max_sge }
        ibv_qp { context, qp_num, events_completed }
        ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type }
        ibv_qp_attr { qp_state, min_rnr_timer }
        ibv_ece { vendor_id, options }
        ibv_sge { addr, length, lkey }
        ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags, wr.rdma.remote_addr, wr.rdma.rkey,
            __bindgen_anon_1.invalidate_rkey as "invalidate_rkey",
            __bindgen_anon_2.bind_mw.mw as "bind_mw.mw",
            __bindgen_anon_2.bind_mw.rkey as "bind_mw.rkey",
            __bindgen_anon_2.bind_mw.bind_info as "bind_mw.bind_info"
        }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_wc { wr_id, status, vendor_err, byte_len, qp_num }
        rdma_event_channel { fd }
        rdma_cm_id {
            verbs, qp, port_num,
            route.addr.__bindgen_anon_1 as "route.addr.src_storage",
            route.addr.__bindgen_anon_2 as "route.addr.dst_storage"
        }
        rdma_cm_event { id, listen_id, event, status, param.conn }
        rdma_conn_param {
            private_data, private_data_len, responder_resources, initiator_depth, retry_count,
            rnr_retry_count
        }
    };
    let mut program = format!("#include <stddef.h>\n{}", include_str!("../rdma.h"));
    for (expression, value) in facts {
        writeln!(program, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("layouts.c");
    std::fs::write(&source, program).unwrap();
    let compiler = Command::new("cc").arg("-fsyntax-only").arg(source).output().expect("cc runs");
    assert!(compiler.status.success(), "{}", String::from_utf8_lossy(&compiler.stderr));
}

#[test]
#[ignore = "needs libibverbs1 and librdmacm1, release 35 or later"]
fn every_function_is_found() {
    let library = Library::open().unwrap();
    assert!(library.ibv_query_ece.is_some());
    assert!(library.ibv_is_fork_initialized.is_some());
}
