"""The process of `worker`. It answers each pickled job with a result or an error message."""

import os
import pickle
import resource
import sys
import time

_MAX_JOB_CPU_SECONDS = 1200


def _limit_cpu_time() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_CPU)
    if hard_limit == resource.RLIM_INFINITY:
        limit = int(time.process_time()) + _MAX_JOB_CPU_SECONDS
        resource.setrlimit(resource.RLIMIT_CPU, (limit, hard_limit))


def main() -> None:
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(sys.stdin.fileno(), "rb") as requests, open(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # A library may print.
        while requests.peek():
            _limit_cpu_time()
            try:
                reply = pickle.load(requests)()
            except Exception as error:
                reply = f"{type(error).__name__}: {error}"
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    main()
