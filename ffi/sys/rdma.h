/* The headers that the bindings are generated from and tested against. */
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
