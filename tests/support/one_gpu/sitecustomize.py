"""With this folder on PYTHONPATH, the NCCL ranks of a server share one GPU.

NCCL refuses two ranks on one GPU of one host. So each process poses as a host of its own, and they talk over loopback.
"""

import os

os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
os.environ["NCCL_IB_DISABLE"] = "1"
if "LOCAL_RANK" in os.environ:
    os.environ["LOCAL_RANK"] = "0"
    os.environ["LOCAL_WORLD_SIZE"] = "1"
