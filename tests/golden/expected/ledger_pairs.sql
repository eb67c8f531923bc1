PRAGMA application_id = 1280984148;
PRAGMA user_version = 1;
PRAGMA journal_mode = wal;
BEGIN TRANSACTION;
CREATE TABLE lanes (
    lane INTEGER PRIMARY KEY, acknowledged INTEGER NOT NULL, cursor TEXT NOT NULL, sent INTEGER NOT NULL,
    repeats INTEGER NOT NULL, expiries INTEGER NOT NULL, finished INTEGER NOT NULL, fence INTEGER NOT NULL,
    holder TEXT, account TEXT NOT NULL, name TEXT NOT NULL, batch_size INTEGER NOT NULL
);
INSERT INTO "lanes" VALUES(0,72,'[[[[10, [0, 0, 0, 10]], [4, [0, 0, 0, 4]]], 9], 1, 12]',80,0,0,0,1,'3ba3f5f43b92602683c19aee62a20342b084dd5971ddd33808d81a328879a547','token ada','ada',4);
INSERT INTO "lanes" VALUES(1,28,'[null, 0, 28]',28,8,0,0,1,NULL,'token ada','ada',4);
CREATE TABLE run (id TEXT NOT NULL, recipe TEXT NOT NULL);
INSERT INTO "run" VALUES('a41c4e43184df5f1','{"seed": 11, "epochs": null, "peer": null, "web data.files": 12, "web data.bytes": 95638, "web data.digest": "e2255af5bbef5d1d", "web data.columns": [["id", "id"], ["text", "text"]], "web data.options": {}, "wiki data.files": 1, "wiki data.bytes": 113522, "wiki data.digest": "ff48aaf200a30897", "wiki data.columns": null, "wiki data.options": {}, "mix.weights": {"web": 0.77, "wiki": 0.23}, "build.task": "sop", "build.tokenizer": "a4e026e218ad47b0", "build.max_length": 48, "build.mask": 0.15, "build.whole_word": true, "build.sentences": "auto", "build.text": "text", "build.padding": "max_length", "shuffle.size": 60, "web stages": "data", "wiki stages": "data", "stages": "mix > build > shuffle", "lanes": 3, "order version": 1}');
CREATE TABLE tokens (digest TEXT PRIMARY KEY, name TEXT NOT NULL, revoked INTEGER NOT NULL DEFAULT 0);
INSERT INTO "tokens" VALUES('2af652422e55f9d71bc34fa587c631507fa8dd5532d9bda266f0c881c28b485f','ada',0);
INSERT INTO "tokens" VALUES('7996febecf588f75b1164545275d2bca2d4e590f42aa63757ab9793f270657fe','bob',1);
COMMIT;
