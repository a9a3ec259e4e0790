CREATE TABLE durabbit_meta (
    identity TEXT NOT NULL,
    version INTEGER NOT NULL
);
INSERT INTO durabbit_meta VALUES (lower(hex(randomblob(16))), 0);

CREATE TABLE durabbit_runs (
    run_id TEXT PRIMARY KEY,
    app TEXT NOT NULL,
    id TEXT NOT NULL,
    generation INTEGER NOT NULL,
    workflow TEXT NOT NULL,
    route TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'running',
    labels TEXT NOT NULL,
    created REAL NOT NULL,
    closed REAL,
    seq INTEGER NOT NULL,
    base INTEGER NOT NULL DEFAULT 0,
    -- The events below trim_to had all been left behind by trim_since.
    trim_to INTEGER,
    trim_since REAL,
    -- Positions in the inbox: the last that is filled, that a step has taken, and that a bounded post may fill.
    posted INTEGER NOT NULL,
    taken INTEGER NOT NULL DEFAULT 0,
    room INTEGER NOT NULL,
    last_bounded INTEGER,
    last_unbounded INTEGER,
    cancel BLOB,
    outcome BLOB,
    stall TEXT,
    stalls INTEGER NOT NULL DEFAULT 0,
    due REAL,
    holder TEXT,
    watchers TEXT NOT NULL,
    UNIQUE (app, id, generation)
);
CREATE INDEX durabbit_runs_due ON durabbit_runs (route, due) WHERE due IS NOT NULL;
CREATE INDEX durabbit_runs_listed ON durabbit_runs (status, app, run_id);
CREATE INDEX durabbit_runs_closed ON durabbit_runs (app, closed) WHERE closed IS NOT NULL;
CREATE INDEX durabbit_runs_to_trim ON durabbit_runs (app, trim_since) WHERE trim_since IS NOT NULL;

CREATE TABLE durabbit_events (
    run_id TEXT,
    seq INTEGER,
    body BLOB NOT NULL,
    PRIMARY KEY (run_id, seq)
);

CREATE TABLE durabbit_inbox (
    run_id TEXT,
    n INTEGER,
    body BLOB NOT NULL,
    PRIMARY KEY (run_id, n)
);

CREATE TABLE durabbit_keys (
    run_id TEXT,
    key TEXT,
    at REAL NOT NULL,
    reply BLOB,
    PRIMARY KEY (run_id, key)
);

CREATE TABLE durabbit_tasks (
    id TEXT PRIMARY KEY,
    run_id TEXT NOT NULL,
    route TEXT NOT NULL,
    body BLOB NOT NULL,
    fence INTEGER NOT NULL,
    holder TEXT,
    due REAL NOT NULL,
    expires REAL,
    progress BLOB,
    heartbeat BLOB,
    cancelled INTEGER NOT NULL,
    exposed INTEGER NOT NULL,
    errand INTEGER NOT NULL,
    gate TEXT
);
CREATE INDEX durabbit_tasks_of_run ON durabbit_tasks (run_id);
CREATE INDEX durabbit_tasks_due ON durabbit_tasks (route, due);
CREATE INDEX durabbit_tasks_expiring ON durabbit_tasks (expires) WHERE expires IS NOT NULL;
CREATE INDEX durabbit_tasks_past_gate ON durabbit_tasks (gate) WHERE gate IS NOT NULL AND holder IS NOT NULL;

CREATE TABLE durabbit_gates (
    name TEXT PRIMARY KEY,
    version INTEGER NOT NULL,
    next_start REAL
);

CREATE TABLE durabbit_schedules (
    app TEXT,
    id TEXT,
    version INTEGER NOT NULL,
    body BLOB NOT NULL,
    due REAL,
    PRIMARY KEY (app, id)
);
CREATE INDEX durabbit_schedules_due ON durabbit_schedules (app, due) WHERE due IS NOT NULL;

CREATE TABLE durabbit_workers (
    address TEXT PRIMARY KEY,
    app TEXT NOT NULL,
    info BLOB NOT NULL,
    expires REAL NOT NULL
);
