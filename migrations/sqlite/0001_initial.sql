-- The same tables as for Postgres. Times are milliseconds since 1970, flags are 0 or 1, money is millionths of a dollar.

CREATE TABLE features (
    id TEXT PRIMARY KEY,
    project TEXT NOT NULL,
    client TEXT NOT NULL,
    repository TEXT NOT NULL,
    title TEXT NOT NULL,
    spec TEXT,
    parent TEXT REFERENCES features (id),
    -- Who may run its steps: '' for any daemon, or the feature's own id for `nachtwerk run`.
    queue TEXT NOT NULL,
    run TEXT NOT NULL,
    status TEXT NOT NULL,
    reason TEXT NOT NULL DEFAULT '',
    -- 1 while it waits for its takt.
    held BIGINT NOT NULL,
    -- It starts on the first tick after this, or with 0 at once and whatever the hour.
    due_from BIGINT NOT NULL,
    priority BIGINT NOT NULL,
    -- Its spec's own id, and a JSON list of those that it waits for.
    spec_id TEXT NOT NULL,
    dependencies TEXT NOT NULL,
    -- Where it came from and what its repairs have dealt with, as JSON.
    origin TEXT NOT NULL,
    -- Another feature's branch that it is built on, or ''.
    onto TEXT NOT NULL,
    -- 1 once its pull request or branch is gone without a merge that we could see.
    closed BIGINT NOT NULL DEFAULT 0,
    branch TEXT,
    commit_id TEXT,
    pull_request TEXT,
    queued_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    simulated BIGINT NOT NULL
);
CREATE INDEX features_held ON features (queue, project, due_from) WHERE held = 1;
CREATE INDEX features_project ON features (project, status);
CREATE INDEX features_status ON features (status, simulated);
CREATE INDEX features_queued ON features (queued_at, id);
CREATE INDEX features_updated ON features (updated_at);
CREATE INDEX features_simulated ON features (project) WHERE simulated = 1 AND queue = '';
CREATE INDEX features_spec ON features (spec_id) WHERE spec_id <> '';
CREATE INDEX features_parent ON features (parent) WHERE parent IS NOT NULL;

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    feature TEXT NOT NULL REFERENCES features (id),
    graph TEXT NOT NULL,
    events BIGINT NOT NULL,
    simulated BIGINT NOT NULL
);

CREATE TABLE events (
    run TEXT NOT NULL REFERENCES runs (id),
    number BIGINT NOT NULL,
    body TEXT NOT NULL,
    at BIGINT NOT NULL,
    simulated BIGINT NOT NULL,
    PRIMARY KEY (run, number)
);
CREATE INDEX events_time ON events (at);

-- Artifacts, pinned graphs and git packs.
CREATE TABLE blobs (
    digest TEXT NOT NULL,
    simulated BIGINT NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (digest, simulated)
);

-- What a check did on a tree, under the digest of all that it depends on. Any row can be deleted.
CREATE TABLE results (
    digest TEXT NOT NULL,
    simulated BIGINT NOT NULL,
    body BLOB NOT NULL,
    at BIGINT NOT NULL,
    PRIMARY KEY (digest, simulated)
);

CREATE TABLE steps (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run TEXT NOT NULL REFERENCES runs (id),
    feature TEXT NOT NULL REFERENCES features (id),
    project TEXT NOT NULL,
    queue TEXT NOT NULL,
    -- Whose share of the night it uses, and its place there: by priority, then older features first.
    share TEXT NOT NULL,
    turn BIGINT NOT NULL,
    task TEXT NOT NULL,
    -- The scope of one more pause that keeps it back.
    pause TEXT,
    -- The same for its project's window.
    window_pause TEXT,
    open BIGINT NOT NULL DEFAULT 1,
    worker TEXT,
    epoch BIGINT NOT NULL DEFAULT 0,
    -- How often a worker vanished while it held the step.
    crashes BIGINT NOT NULL DEFAULT 0,
    -- When it can next be claimed: the end of a pause after a fault, or of a lease.
    due_at BIGINT NOT NULL,
    started_at BIGINT,
    ended_at BIGINT,
    result TEXT,
    log TEXT,
    simulated BIGINT NOT NULL
);
CREATE INDEX steps_open ON steps (queue, share, turn, id) WHERE open = 1;
CREATE INDEX steps_held ON steps (worker) WHERE open = 1 AND worker IS NOT NULL;
CREATE INDEX steps_share ON steps (share, started_at);
CREATE INDEX steps_logs ON steps (ended_at) WHERE log IS NOT NULL;
CREATE INDEX steps_feature ON steps (feature, open);

CREATE TABLE escalations (
    run TEXT NOT NULL REFERENCES runs (id),
    -- The event that led to it.
    number BIGINT NOT NULL,
    question TEXT NOT NULL,
    answer TEXT,
    asked_at BIGINT NOT NULL,
    simulated BIGINT NOT NULL,
    PRIMARY KEY (run, number)
);

CREATE TABLE outbox (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    channel TEXT NOT NULL,
    body TEXT NOT NULL,
    open BIGINT NOT NULL DEFAULT 1,
    attempts BIGINT NOT NULL DEFAULT 0,
    due_at BIGINT NOT NULL,
    simulated BIGINT NOT NULL,
    UNIQUE (name, channel)
);
CREATE INDEX outbox_open ON outbox (channel, simulated, id) WHERE open = 1;

CREATE TABLE ledger (
    id INTEGER PRIMARY KEY,
    -- These refer to nothing, since real money outlasts the simulated feature that it was spent on.
    feature TEXT NOT NULL,
    run TEXT NOT NULL,
    step BIGINT NOT NULL,
    -- The same if a booking is repeated, because the reply to its commit was lost.
    booking BIGINT NOT NULL DEFAULT 0,
    project TEXT NOT NULL,
    client TEXT NOT NULL,
    node TEXT NOT NULL,
    model TEXT NOT NULL,
    subscription BIGINT NOT NULL,
    -- NULL for a call. Else the row reserves for a step's next calls, and this is the epoch of its lease.
    reserved_in BIGINT,
    input BIGINT NOT NULL,
    output BIGINT NOT NULL,
    cache_read BIGINT NOT NULL,
    cache_write BIGINT NOT NULL,
    -- NULL where the model has no price: unknown is not zero.
    cost BIGINT,
    -- What counts against caps.
    counted_tokens BIGINT NOT NULL,
    counted_cost BIGINT NOT NULL,
    at BIGINT NOT NULL,
    simulated BIGINT NOT NULL
);
CREATE INDEX ledger_step ON ledger (step);
CREATE INDEX ledger_run ON ledger (run);
CREATE INDEX ledger_feature ON ledger (feature);
CREATE INDEX ledger_time ON ledger (at);
CREATE INDEX ledger_client ON ledger (LOWER(client), at);

CREATE TABLE pauses (
    -- An operator's is 'all', 'project:<name>' or 'feature:<id>'. Any other keeps back only the steps that name it.
    scope TEXT PRIMARY KEY,
    cause TEXT NOT NULL DEFAULT '',
    ends_at BIGINT,
    -- The feature whose question it waits for.
    asked_by TEXT
);

CREATE TABLE audit (
    id INTEGER PRIMARY KEY,
    feature TEXT NOT NULL REFERENCES features (id),
    step BIGINT NOT NULL REFERENCES steps (id),
    decision TEXT NOT NULL,
    at BIGINT NOT NULL,
    simulated BIGINT NOT NULL
);
CREATE INDEX audit_feature ON audit (feature);

-- Its project, client and repository are its feature's. No simulated feature has a row here.
CREATE TABLE memory (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    feature TEXT NOT NULL REFERENCES features (id),
    source TEXT NOT NULL,
    body TEXT NOT NULL,
    at BIGINT NOT NULL
);

CREATE TABLE shares (name TEXT PRIMARY KEY);

-- How far the daemons have got with what recurs, as JSON.
CREATE TABLE marks (name TEXT PRIMARY KEY, body TEXT NOT NULL);

-- Sums for each day since 1970, in UTC. `node` and `model` are '' where they do not apply.
CREATE TABLE tallies (
    simulated BIGINT NOT NULL,
    day BIGINT NOT NULL,
    project TEXT NOT NULL,
    client TEXT NOT NULL,
    measure TEXT NOT NULL,
    node TEXT NOT NULL,
    model TEXT NOT NULL,
    amount BIGINT NOT NULL,
    PRIMARY KEY (simulated, day, project, client, measure, node, model)
);

CREATE TABLE tokens (
    name TEXT PRIMARY KEY,
    -- SHA-256 of the secret.
    hash TEXT NOT NULL UNIQUE,
    may_act BIGINT NOT NULL,
    -- '' for all.
    client TEXT NOT NULL,
    is_link BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT
);

-- What humans did.
CREATE TABLE deeds (
    id INTEGER PRIMARY KEY,
    at BIGINT NOT NULL,
    author TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    client TEXT NOT NULL
);

CREATE TABLE workers (
    name TEXT PRIMARY KEY,
    host TEXT NOT NULL,
    version TEXT NOT NULL,
    slots BIGINT NOT NULL,
    draining BIGINT NOT NULL,
    alive_until BIGINT NOT NULL
);
