-- The id of the scheduler that holds the epoch, unless it has given it up.
ALTER TABLE leader ADD COLUMN holder TEXT;

-- The schedulers of a cluster. Each writes its own row twice a second, with the database's time.
CREATE TABLE schedulers (id TEXT PRIMARY KEY, seen_at INTEGER NOT NULL, is_draining INTEGER NOT NULL, status TEXT NOT NULL);
