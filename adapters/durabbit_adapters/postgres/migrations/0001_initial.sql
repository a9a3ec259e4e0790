CREATE TABLE durabbit.meta (
    identity text NOT NULL,
    version int NOT NULL
);
INSERT INTO durabbit.meta VALUES (gen_random_uuid(), 0);

-- Unlike now(), this does not stand still while a statement waits for a lock.
CREATE FUNCTION durabbit.clock() RETURNS float8 LANGUAGE sql VOLATILE
AS $$ SELECT date_part('epoch', clock_timestamp()) $$;

CREATE TABLE durabbit.runs (
    run_id text COLLATE "C" PRIMARY KEY,
    app text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    generation int NOT NULL,
    workflow text NOT NULL,
    route text COLLATE "C" NOT NULL,
    status text COLLATE "C" NOT NULL DEFAULT 'running',
    labels jsonb NOT NULL,
    created float8 NOT NULL DEFAULT durabbit.clock(),
    closed float8,
    seq bigint NOT NULL,
    base bigint NOT NULL DEFAULT 0,
    -- The events below trim_to had all been left behind by trim_since.
    trim_to bigint,
    trim_since float8,
    -- Positions in the inbox: the last that is filled, that a step has taken, and that a bounded post may fill.
    posted bigint NOT NULL,
    taken bigint NOT NULL DEFAULT 0,
    room bigint NOT NULL,
    last_bounded bigint,
    last_unbounded bigint,
    cancel bytea,
    outcome bytea,
    stall text,
    stalls int NOT NULL DEFAULT 0,
    due float8,
    holder text,
    watchers text[] NOT NULL,
    UNIQUE (app, id, generation)
) WITH (fillfactor = 80);
CREATE INDEX runs_due ON durabbit.runs (route, due) WHERE due IS NOT NULL;
CREATE INDEX runs_listed ON durabbit.runs (status, app, run_id);
CREATE INDEX runs_closed ON durabbit.runs (app, closed) WHERE closed IS NOT NULL;
CREATE INDEX runs_to_trim ON durabbit.runs (app, trim_since) WHERE trim_since IS NOT NULL;

CREATE TABLE durabbit.events (
    run_id text COLLATE "C",
    seq bigint,
    body bytea NOT NULL,
    PRIMARY KEY (run_id, seq)
);

CREATE TABLE durabbit.inbox (
    run_id text COLLATE "C",
    n bigint,
    body bytea NOT NULL,
    PRIMARY KEY (run_id, n)
);

CREATE TABLE durabbit.keys (
    run_id text COLLATE "C",
    key text COLLATE "C",
    at float8 NOT NULL DEFAULT durabbit.clock(),
    reply bytea,
    PRIMARY KEY (run_id, key)
);

CREATE TABLE durabbit.tasks (
    id text COLLATE "C" PRIMARY KEY,
    run_id text COLLATE "C" NOT NULL,
    route text COLLATE "C" NOT NULL,
    body bytea NOT NULL,
    fence int NOT NULL,
    holder text,
    due float8 NOT NULL,
    expires float8,
    progress bytea,
    heartbeat bytea,
    cancelled bool NOT NULL DEFAULT false,
    exposed bool NOT NULL DEFAULT false,
    errand bool NOT NULL,
    gate text COLLATE "C"
);
CREATE INDEX tasks_of_run ON durabbit.tasks (run_id);
CREATE INDEX tasks_due ON durabbit.tasks (route, due);
CREATE INDEX tasks_expiring ON durabbit.tasks (expires) WHERE expires IS NOT NULL;
CREATE INDEX tasks_past_gate ON durabbit.tasks (gate) WHERE gate IS NOT NULL AND holder IS NOT NULL;

CREATE TABLE durabbit.gates (
    name text COLLATE "C" PRIMARY KEY,
    version bigint NOT NULL,
    next_start float8
);

CREATE TABLE durabbit.schedules (
    app text COLLATE "C",
    id text COLLATE "C",
    version bigint NOT NULL,
    body bytea NOT NULL,
    due float8,
    PRIMARY KEY (app, id)
);
CREATE INDEX schedules_due ON durabbit.schedules (app, due) WHERE due IS NOT NULL;

CREATE TABLE durabbit.workers (
    address text PRIMARY KEY,
    app text NOT NULL,
    info bytea NOT NULL,
    expires float8 NOT NULL
);
