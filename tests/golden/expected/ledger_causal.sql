PRAGMA application_id = 1280984148;
PRAGMA user_version = 1;
PRAGMA journal_mode = wal;
BEGIN TRANSACTION;
CREATE TABLE lanes (
    lane INTEGER PRIMARY KEY, acknowledged INTEGER NOT NULL, cursor TEXT NOT NULL, sent INTEGER NOT NULL,
    repeats INTEGER NOT NULL, expiries INTEGER NOT NULL, finished INTEGER NOT NULL, fence INTEGER NOT NULL,
    holder TEXT, account TEXT NOT NULL, name TEXT NOT NULL, batch_size INTEGER NOT NULL
);
INSERT INTO "lanes" VALUES(0,72,'[[[[[7, [0, 0, 1, 3]]], 0], 156], 1, 22]',80,0,0,0,1,'3ba3f5f43b92602683c19aee62a20342b084dd5971ddd33808d81a328879a547','token ada','ada',4);
INSERT INTO "lanes" VALUES(1,28,'[null, 0, 28]',28,8,0,0,1,NULL,'token ada','ada',4);
CREATE TABLE run (id TEXT NOT NULL, recipe TEXT NOT NULL);
INSERT INTO "run" VALUES('779405d7ab877058','{"seed": 0, "epochs": 2, "peer": null, "web data.files": 2, "web data.bytes": 11694, "web data.digest": "ee28e613272491b8", "web data.columns": null, "web data.options": {}, "mix.weights": {"web": 1.0}, "build.task": "causal", "build.tokenizer": "3554a33e9f3dc036", "build.max_length": 32, "build.text": "text", "build.eos": 5, "shuffle.size": 50, "web stages": "data", "stages": "mix > build > cut > shuffle", "lanes": 3, "order version": 1}');
CREATE TABLE tokens (digest TEXT PRIMARY KEY, name TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0);
INSERT INTO "tokens" VALUES('4a11ed4d67d1a69806adc1b8254e77a30eae597aa4b78ab92f61ea79ec6032c5','ada',0);
INSERT INTO "tokens" VALUES('43825d7eaa227410909349d11d90ec0d827febd71118711288863eb4d2b08a35','bob',1);
COMMIT;
