-- These tables only spare some reading. A row that is missing or out of date is passed over.

-- An ended job's hosts, 16 bytes each. `sizes` says how many are in each state, in their order.
CREATE TABLE tallies (job_id TEXT PRIMARY KEY, sizes TEXT NOT NULL, host_ids BLOB NOT NULL);

-- An ended queue with only a few of its hosts.
CREATE TABLE queue_briefs (queue_id TEXT PRIMARY KEY, ended_at BIGINT NOT NULL, record TEXT NOT NULL, status TEXT NOT NULL);

-- The documents that each of the latest versions of the directory has put or deleted.
CREATE TABLE directory_changes (version BIGINT PRIMARY KEY, touched TEXT NOT NULL);
