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
