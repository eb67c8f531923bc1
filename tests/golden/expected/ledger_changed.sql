PRAGMA application_id = 1280984148;
PRAGMA user_version = 2;
PRAGMA journal_mode = wal;
BEGIN TRANSACTION;
CREATE TABLE lanes (
    lane INTEGER PRIMARY KEY, acknowledged INTEGER NOT NULL, cursor TEXT NOT NULL, sent INTEGER NOT NULL,
    repeats INTEGER NOT NULL, expiries INTEGER NOT NULL, finished INTEGER NOT NULL, fence INTEGER NOT NULL,
    holder TEXT, account TEXT NOT NULL, name TEXT NOT NULL, batch_size INTEGER NOT NULL
);
INSERT INTO "lanes" VALUES(0,48,'[[[[4, null], [1, [0, 0, 0, 0, "eNrtyyEOACAMQ9G2bCDg/udlQILFIvZExU8KYHQ88aouU6GcdmqskVEoEIrQVtY+IaUfTTZFAHA="]]], 0], 1, 24]',48,0,0,0,3,NULL,'a2876776c9a71fc75a16c4396ed67dec1ed889cd032cfdf726d52d9b25feba1c','vm:4052',8);
CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "notes" VALUES('sources','{"web": {"what": ["/corpus/web"], "split": "train"}, "wiki": {"what": ["/corpus/wiki.jsonl"], "split": "train"}}');
INSERT INTO "notes" VALUES('history','{"changes": [{"number": 1, "epoch": 0, "slot": 24, "words": ["sources"], "differences": ["source ''web'' was added"], "counts": {}}], "pasts": {"wiki": {"segments": [{"first": 0, "until": 1, "first_pool": 0, "key": "a0667891bf553336", "share": 1.0, "lanes": 1, "files": null}], "splits": []}}, "paused": {}}');
CREATE TABLE run (id TEXT NOT NULL, recipe TEXT NOT NULL);
INSERT INTO "run" VALUES('7d208bf9cbe1c85d','{"seed": 0, "epochs": null, "peer": null, "web data.files": 12, "web data.bytes": 95638, "web data.digest": "e2255af5bbef5d1d", "web data.columns": null, "web data.options": {}, "wiki data.files": 1, "wiki data.bytes": 113522, "wiki data.digest": "ff48aaf200a30897", "wiki data.columns": null, "wiki data.options": {}, "mix.weights": {"web": 0.666666666667, "wiki": 0.333333333333}, "build.task": "mlm", "build.tokenizer": "d08cd7b1260f43ba", "build.max_length": 48, "build.mask": 0.15, "build.whole_word": true, "build.views": 1, "build.words": null, "build.text": "text", "build.padding": "max_length", "shuffle.size": 60, "web stages": "data", "wiki stages": "data", "stages": "mix > build > shuffle", "lanes": 1, "order version": 2}');
CREATE TABLE tokens (digest TEXT PRIMARY KEY, name TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0);
COMMIT;
