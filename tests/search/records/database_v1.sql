-- A tuning database of format version 1. Every later release must open it: never edit it.
PRAGMA application_id = 1415201858;
PRAGMA user_version = 1;
CREATE TABLE record (
    chip TEXT NOT NULL,
    key TEXT NOT NULL,
    config TEXT NOT NULL,
    evidence TEXT NOT NULL,
    device TEXT NOT NULL,
    threads INTEGER NOT NULL,
    date TEXT NOT NULL,
    seconds REAL,
    default_seconds REAL,
    default_config TEXT,
    features TEXT NOT NULL,
    failure TEXT,
    release TEXT NOT NULL,
    in_model INTEGER NOT NULL,
    UNIQUE (chip, key, config, evidence, device, threads, date)
);
INSERT INTO record VALUES
('x86:avx2', 'gemm', '{"rows":6}', 'hardware', 'a processor', 2, '2026-01-01T00:00:00.000000+00:00', 0.002, 0.002, '{"rows":6}', '[6.0]', NULL, '0.1.0', 0),
('x86:avx2', 'gemm', '{"rows":4}', 'hardware', 'a processor', 2, '2026-01-01T00:00:01.000000+00:00', 0.0016, 0.002, '{"rows":6}', '[4.0]', NULL, '0.1.0', 1),
('x86:avx2', 'gemm', '{"rows":9}', 'hardware', 'a processor', 2, '2026-01-01T00:00:02.000000+00:00', NULL, NULL, '{"rows":6}', '[9.0]', 'it crashed', '0.1.0', 0),
('cuda:sm_80', 'gemm', '{"order":"mn","stages":3}', 'estimated', 'cuda:sm_80', 0, '2026-01-01T00:00:03.000000+00:00', 0.00001, 0.00002, NULL, '[]', NULL, '0.1.0', 0);
