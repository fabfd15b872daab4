"""Measure durable graph engines on the same workloads and print one JSON line.

Every step receives an artifact (1 KiB by default), changes it and hands it on. Each
engine is set to commit a step before it starts the next. Every run's final artifact is
checked, so a skipped or repeated step fails the benchmark.

Workloads:
  w1  one run of a 1,000-step chain of no-op steps
  w2  1,000 runs of a 7-step chain, 16 at a time
  w4  process start to first finished step (new store, then restart), and idle RSS

The peer `floor` is no engine: it commits one row per step, to show what the store costs.

Linux only. Install peers.txt first.
Postgres needs --postgres-url, for a role that may create databases; a scratch database
is created and dropped. RSS and CPU cover this process, never Postgres.
Put --work-dir on a real disk: fsync on a tmpfs is free.

Example:
  peers.py --peer dbos --store sqlite --workload w2 --work-dir .
"""

from __future__ import annotations

import argparse
import json
import os
import queue
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import urlsplit

# Peers are imported inside their own functions, so that none pays for another's
# import time or memory.

IDLE_SECONDS = 2.0
SIZES = {  # workload: (runs, steps, concurrency)
    "w1": (1, 1000, 1),
    "w2": (1000, 7, 16),
    "w4": (1, 1, 1),
}
PACKAGES = {
    "langgraph": ["langgraph", "langgraph-checkpoint-sqlite", "langgraph-checkpoint-postgres"],
    "dbos": ["dbos"],
    "floor": [],
}


@dataclass(frozen=True)
class Case:
    """One measurement. `location` is a SQLite file name or a Postgres URL."""

    peer: str
    store: str
    location: str
    runs: int
    steps: int
    concurrency: int
    artifact_bytes: int
    sqlite_wal: bool
    langgraph_loop: bool


@dataclass
class Engine:
    """A started peer. `run` takes a first artifact through one chain, from any thread."""

    run: Callable[[str], str]
    settings: dict[str, Any] = field(default_factory=dict)


def do_step(artifact: str) -> str:
    """Do one step's work: rotate the artifact by one."""
    return artifact[1:] + artifact[0]


def run_checked(engine: Engine, case: Case) -> None:
    """Run one chain on a new artifact and check that every step ran exactly once."""
    artifact = os.urandom(case.artifact_bytes).hex()[: case.artifact_bytes]
    shift = case.steps % len(artifact)
    if engine.run(artifact) != artifact[shift:] + artifact[:shift]:
        raise RuntimeError(f"{case.peer} returned a wrong artifact")


# Stores


def sqlite_settings(connection: Any) -> dict[str, Any]:
    """Read the durability settings of a live sqlite3 connection."""
    return {
        name: connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("journal_mode", "synchronous")
    }


def postgres_settings(url: str) -> dict[str, Any]:
    """Read the server's version and durability settings."""
    import psycopg

    names = ["server_version", "fsync", "synchronous_commit"]
    with psycopg.connect(url) as connection:
        query = "SELECT name, setting FROM pg_settings WHERE name = ANY(%s)"
        return dict(connection.execute(query, [names]).fetchall())


@contextmanager
def scratch_store(store: str, work_dir: Path, postgres_url: str | None) -> Iterator[str]:
    """Yield the location of an empty store, and remove it afterwards."""
    if store == "sqlite":
        with tempfile.TemporaryDirectory(prefix="peer-bench-", dir=work_dir) as directory:
            yield str(Path(directory).resolve() / "store.db")
        return

    import psycopg

    assert postgres_url is not None
    name = f"peer_bench_{uuid.uuid4().hex}"
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(postgres_url)._replace(path=f"/{name}").geturl()
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


# Peers


class GraphState(TypedDict):
    artifact: str
    done: int


@contextmanager
def start_langgraph(case: Case) -> Iterator[Engine]:
    """LangGraph with durability="sync": one node per step, or one node in a loop."""
    os.environ["LANGSMITH_TRACING"] = "false"
    from langgraph.graph import END, START, StateGraph

    def node(state: GraphState) -> GraphState:
        return {"artifact": do_step(state["artifact"]), "done": state["done"] + 1}

    builder = StateGraph(GraphState)
    if case.langgraph_loop:
        builder.add_node("step", node)
        builder.add_edge(START, "step")
        builder.add_conditional_edges("step", lambda s: "step" if s["done"] < case.steps else END)
    else:
        builder.add_sequence([(f"s{index}", node) for index in range(case.steps)])
        builder.add_edge(START, "s0")

    graphs: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(artifact: str) -> str:
        config = {
            "configurable": {"thread_id": uuid.uuid4().hex},
            "recursion_limit": case.steps + 5,
        }
        graph = graphs.get()
        try:
            state = graph.invoke({"artifact": artifact, "done": 0}, config, durability="sync")
        finally:
            graphs.put(graph)
        return str(state["artifact"])

    engine = Engine(run)
    with ExitStack() as stack:
        if case.store == "sqlite":
            from langgraph.checkpoint.sqlite import SqliteSaver

            shared = stack.enter_context(SqliteSaver.from_conn_string(case.location))
            shared.setup()
            engine.settings = sqlite_settings(shared.conn)
            compiled = builder.compile(checkpointer=shared)
            for _ in range(case.concurrency):
                graphs.put(compiled)
        else:
            from langgraph.checkpoint.postgres import PostgresSaver

            # A saver serialises its callers, so each concurrent run gets its own.
            for _ in range(case.concurrency):
                saver = stack.enter_context(PostgresSaver.from_conn_string(case.location))
                saver.setup()
                graphs.put(builder.compile(checkpointer=saver))
        yield engine


@contextmanager
def start_dbos(case: Case) -> Iterator[Engine]:
    """DBOS: a workflow that calls one step function in a loop, without a queue."""
    import sqlalchemy
    from dbos import DBOS

    settings: dict[str, Any] = {}
    url = case.location
    if case.store == "sqlite":
        url = f"sqlite:///{case.location}"
        if case.sqlite_wal:
            with closing(sqlite3.connect(case.location)) as connection:
                connection.execute("PRAGMA journal_mode=WAL")

        @sqlalchemy.event.listens_for(sqlalchemy.pool.Pool, "checkin")
        def record_settings(connection: Any, _record: Any) -> None:
            if connection is not None and not settings:
                settings.update(sqlite_settings(connection))

    DBOS(config={"name": "peer-bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def step(artifact: str) -> str:
        return do_step(artifact)

    @DBOS.workflow()
    def chain(artifact: str) -> str:
        for _ in range(case.steps):
            artifact = step(artifact)
        return artifact

    DBOS.launch()
    try:
        yield Engine(chain, settings)
    finally:
        DBOS.destroy()


@contextmanager
def start_floor(case: Case) -> Iterator[Engine]:
    """No engine: one single-row commit per step."""
    connections: queue.SimpleQueue[Any] = queue.SimpleQueue()
    insert = f"INSERT INTO steps VALUES ({'?' if case.store == 'sqlite' else '%s'})"

    def run(artifact: str) -> str:
        for _ in range(case.steps):
            artifact = do_step(artifact)
            connection = connections.get()
            try:
                connection.execute(insert, [artifact])
            finally:
                connections.put(connection)
        return artifact

    engine = Engine(run)
    with ExitStack() as stack:
        opened: list[Any]
        if case.store == "sqlite":
            writer = sqlite3.connect(case.location, isolation_level=None, check_same_thread=False)
            writer.execute("PRAGMA journal_mode=WAL")
            writer.execute("PRAGMA synchronous=FULL")
            engine.settings = sqlite_settings(writer)
            opened = [writer]
        else:
            import psycopg

            opened = [
                psycopg.connect(case.location, autocommit=True) for _ in range(case.concurrency)
            ]
        opened[0].execute("CREATE TABLE IF NOT EXISTS steps (artifact TEXT)")
        for each in opened:
            connections.put(stack.enter_context(closing(each)))
        yield engine


PEERS: dict[str, Callable[[Case], AbstractContextManager[Engine]]] = {
    "langgraph": start_langgraph,
    "dbos": start_dbos,
    "floor": start_floor,
}


# Measurements


def memory_mib(key: str) -> float:
    """Read a status field of this process, such as VmRSS."""
    status = Path("/proc/self/status").read_text()
    return round(int(status.split(f"{key}:")[1].split()[0]) / 1024, 1)


def measure_throughput(case: Case) -> dict[str, Any]:
    """Time the runs of w1 or w2. Start-up and graph compilation are left out."""
    with PEERS[case.peer](case) as engine, ThreadPoolExecutor(case.concurrency) as pool:
        cpu_before, started = time.process_time(), time.perf_counter()
        list(pool.map(lambda _: run_checked(engine, case), range(case.runs)))
        wall, cpu = time.perf_counter() - started, time.process_time() - cpu_before
        total = case.runs * case.steps
        return {
            "wall_s": round(wall, 3),
            "ms_per_step": round(1000 * wall / total, 3),
            "steps_per_s": round(total / wall, 1),
            "cpu_ms_per_step": round(1000 * cpu / total, 3),
            "peak_rss_mib": memory_mib("VmHWM"),
            "settings": engine.settings,
        }


def cold_start_child(case: Case) -> None:
    """Finish one run, then report when that was and the memory held after idling."""
    with PEERS[case.peer](case) as engine:
        run_checked(engine, case)
        finished = time.monotonic()
        time.sleep(IDLE_SECONDS)
        rss = memory_mib("VmRSS")
        print(json.dumps({"finished": finished, "rss": rss, "settings": engine.settings}))


def measure_cold_start(case: Case) -> dict[str, Any]:
    """Start a new interpreter twice: on the empty store, then on the store it left."""
    result: dict[str, Any] = {}
    for key in ("cold_start_ms", "restart_ms"):
        started = time.monotonic()  # The clock is shared between processes on Linux.
        output = subprocess.check_output(
            [sys.executable, __file__, "--cold-start-child"],
            input=json.dumps(asdict(case)),
            text=True,
        )
        child = json.loads(output.splitlines()[-1])
        result[key] = round(1000 * (child["finished"] - started), 1)
        result.setdefault("idle_rss_mib", child["rss"])
        result.setdefault("settings", child["settings"])
    return result


def versions(case: Case) -> dict[str, str]:
    """Report the versions of what was measured."""
    from importlib.metadata import version

    found = {"python": sys.version.split()[0], **{p: version(p) for p in PACKAGES[case.peer]}}
    if case.store == "sqlite":
        found["sqlite"] = sqlite3.sqlite_version
    return found


def positive(text: str) -> int:
    """Parse a size for argparse."""
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, filling in the workload's sizes."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peer", required=True, choices=PEERS)
    add("--store", default="sqlite", choices=["sqlite", "postgres"])
    add("--workload", required=True, choices=SIZES)
    add("--runs", type=positive, help="number of runs (default: the workload's)")
    add("--steps", type=positive, help="steps in a run (default: the workload's)")
    add("--concurrency", type=positive, help="runs at a time (default: the workload's)")
    add("--artifact-bytes", type=positive, default=1024)
    add("--work-dir", type=Path, default=Path(), help="where SQLite files go (default: here)")
    add("--postgres-url", help="postgresql:// URL of a role that may create databases")
    add("--sqlite-wal", action="store_true", help="DBOS: use WAL, not its default")
    add("--langgraph-loop", action="store_true", help="LangGraph: loop on one node")
    args = parser.parse_args()
    if args.store == "postgres" and not args.postgres_url:
        parser.error("--store postgres needs --postgres-url")
    for name, size in zip(("runs", "steps", "concurrency"), SIZES[args.workload], strict=True):
        if getattr(args, name) is None:
            setattr(args, name, size)
    return args


def main() -> None:
    if sys.argv[1:] == ["--cold-start-child"]:
        cold_start_child(Case(**json.load(sys.stdin)))
        return

    args = parse_arguments()
    load = os.getloadavg()[0]
    with scratch_store(args.store, args.work_dir, args.postgres_url) as location:
        case = Case(
            peer=args.peer,
            store=args.store,
            location=location,
            runs=args.runs,
            steps=args.steps,
            concurrency=args.concurrency,
            artifact_bytes=args.artifact_bytes,
            sqlite_wal=args.sqlite_wal,
            langgraph_loop=args.langgraph_loop,
        )
        result = measure_cold_start(case) if args.workload == "w4" else measure_throughput(case)
        if case.store == "postgres":
            result["settings"] = postgres_settings(location)

    shown = {k: v for k, v in asdict(case).items() if k != "location"}
    context = {"load_before": round(load, 2), "versions": versions(case)}
    print(json.dumps({"workload": args.workload, **shown, **result, **context}))


if __name__ == "__main__":
    main()
