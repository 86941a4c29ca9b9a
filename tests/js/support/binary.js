// The program under test.

import assert from "node:assert/strict";

export const BELFRY = process.env.BELFRY_TEST_BINARY;
assert.ok(BELFRY, "Set BELFRY_TEST_BINARY to the absolute path of belfry, or use tests/run");
