-- Times are milliseconds since 1970. Columns that hold JSON are never searched.

-- One row. Each transaction of the leader locks it and checks the epoch.
CREATE TABLE leader (
    epoch BIGINT NOT NULL,
    -- A clock that runs only while a scheduler is ready. Hosts' deadlines are set by it.
    ready_ms BIGINT NOT NULL
);
INSERT INTO leader VALUES (0, 0);

-- One row. It rises with each change of access, so that a scheduler knows when its copy is stale.
CREATE TABLE directory (version BIGINT NOT NULL);
INSERT INTO directory VALUES (0);

-- `mac` shows that the holder of the key file wrote the row.
CREATE TABLE settings (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE users (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE tokens (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE roles (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE grants (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE approval_rules (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE join_tokens (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE webhooks (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE queue_definitions (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE queue_versions (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE crons (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE cron_versions (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE modules (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE module_versions (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE files (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE secrets (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);
CREATE TABLE host_configs (id TEXT COLLATE "C" PRIMARY KEY, document TEXT NOT NULL, mac BYTEA NOT NULL);

CREATE TABLE hosts (
    id TEXT COLLATE "C" PRIMARY KEY,
    -- The name in lower case, until the host is removed.
    name TEXT COLLATE "C" UNIQUE,
    public_key TEXT COLLATE "C" NOT NULL UNIQUE,
    record TEXT NOT NULL,
    contact TEXT NOT NULL
);

CREATE TABLE jobs (
    id TEXT COLLATE "C" PRIMARY KEY,
    state TEXT NOT NULL,
    owner TEXT COLLATE "C" NOT NULL,
    idempotency_key TEXT COLLATE "C",
    ended_at BIGINT,
    status TEXT NOT NULL,
    record TEXT NOT NULL,
    params TEXT NOT NULL
);
CREATE INDEX jobs_by_state ON jobs (state, id);
CREATE INDEX jobs_by_owner ON jobs (owner, id);
CREATE UNIQUE INDEX jobs_by_key ON jobs (idempotency_key) WHERE idempotency_key IS NOT NULL;

CREATE TABLE executions (
    job_id TEXT COLLATE "C" NOT NULL,
    position BIGINT NOT NULL,
    host_id TEXT COLLATE "C" NOT NULL,
    host TEXT NOT NULL,
    state TEXT NOT NULL,
    status TEXT NOT NULL,
    -- The first and last bytes of each stream, joined. `status` says where they meet.
    stdout BYTEA,
    stderr BYTEA,
    PRIMARY KEY (job_id, position)
);
CREATE INDEX executions_by_host ON executions (host_id, job_id);

CREATE TABLE queues (
    id TEXT COLLATE "C" PRIMARY KEY,
    state TEXT NOT NULL,
    idempotency_key TEXT COLLATE "C",
    ended_at BIGINT,
    status TEXT NOT NULL,
    record TEXT NOT NULL,
    spec TEXT NOT NULL
);
CREATE INDEX queues_by_state ON queues (state, id);
CREATE UNIQUE INDEX queues_by_key ON queues (idempotency_key) WHERE idempotency_key IS NOT NULL;

-- A step with no row is pending.
CREATE TABLE steps (queue_id TEXT COLLATE "C" NOT NULL, slot BIGINT NOT NULL, status TEXT NOT NULL, PRIMARY KEY (queue_id, slot));

-- `queue_id` is the id of the first step among those that are joined, and becomes their queue's.
CREATE TABLE drafts (id TEXT COLLATE "C" PRIMARY KEY, queue_id TEXT COLLATE "C" NOT NULL, user_id TEXT NOT NULL, step TEXT NOT NULL);
CREATE INDEX drafts_by_queue ON drafts (queue_id);

-- `source` is empty for the scheduler, a host's id in agent mode, and the work's id for a run on request.
CREATE TABLE cron_runs (
    cron_id TEXT COLLATE "C" NOT NULL,
    scheduled_at BIGINT NOT NULL,
    source TEXT COLLATE "C" NOT NULL,
    work_id TEXT NOT NULL,
    run TEXT NOT NULL,
    PRIMARY KEY (cron_id, scheduled_at, source)
);
CREATE INDEX cron_runs_by_source ON cron_runs (cron_id, source, scheduled_at);
CREATE INDEX cron_runs_by_time ON cron_runs (scheduled_at);

-- How a cron stands on each host and, under an empty `host_id`, in the scheduler.
CREATE TABLE cron_standings (
    cron_id TEXT COLLATE "C" NOT NULL,
    host_id TEXT COLLATE "C" NOT NULL,
    standing TEXT NOT NULL,
    PRIMARY KEY (cron_id, host_id)
);

-- `file_id` is that of an upload, or of the execution of `get` that fetched it. Both rise with time.
CREATE TABLE chunks (file_id TEXT COLLATE "C" NOT NULL, position BIGINT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (file_id, position));
ALTER TABLE chunks ALTER data SET STORAGE EXTERNAL;

-- What Processors have stored. An id starts with the record's time.
CREATE TABLE records (id TEXT COLLATE "C" PRIMARY KEY, module TEXT COLLATE "C" NOT NULL, host_id TEXT COLLATE "C" NOT NULL, record TEXT NOT NULL);
CREATE INDEX records_by_module ON records (module, id);
CREATE INDEX records_by_host ON records (module, host_id, id);

-- An entry is written here with its action, and moves to `audit` when the leader chains it.
CREATE TABLE audit_pending (arrival BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, entry TEXT NOT NULL, mac BYTEA NOT NULL);

CREATE TABLE audit (
    seq BIGINT PRIMARY KEY,
    id TEXT COLLATE "C" NOT NULL UNIQUE,
    entry TEXT NOT NULL,
    hash BYTEA NOT NULL,
    signature BYTEA,
    mac BYTEA NOT NULL
);

-- The times in each block of 1,024 entries. Entries are not in the order of time if a clock stepped.
CREATE TABLE audit_blocks (block BIGINT PRIMARY KEY, earliest BIGINT NOT NULL, latest BIGINT NOT NULL);

-- The search index. Its rowid is the entry's seq.
CREATE TABLE audit_terms (rowid BIGINT PRIMARY KEY, terms TEXT[] NOT NULL);
CREATE INDEX audit_terms_index ON audit_terms USING gin (terms);

CREATE TABLE deliveries (
    id TEXT COLLATE "C" PRIMARY KEY,
    webhook_id TEXT COLLATE "C" NOT NULL,
    next_attempt_at BIGINT,
    delivery TEXT NOT NULL,
    payload TEXT NOT NULL
);
CREATE INDEX deliveries_by_webhook ON deliveries (webhook_id, id);
CREATE INDEX deliveries_due ON deliveries (webhook_id, next_attempt_at) WHERE next_attempt_at IS NOT NULL;
