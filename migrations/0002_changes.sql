-- What the Changes worker calls to check rows as a subscriber. Neither function names an object of
-- the tenant's, so neither blocks its DDL. `set role` gives the caller its own role back on return.
-- They run with the caller's rights, and let nobody do more than with `set role` itself.

create or replace function realtime.belfry_row_security(role_name text, entity oid)
returns boolean language plpgsql set role = none as $$
begin
  perform pg_catalog.set_config('role', role_name, true);
  return pg_catalog.row_security_active(entity);
end $$;

-- Executes a prepared statement once for each pair of claims and input. One pair's error is its own.
-- It stops early after a quarter of the statement's time, so that a pair that is cancelled has had
-- the rest to itself, and the caller asks again for those that are left.
create or replace function realtime.belfry_judge(role_name text, statement text, claims text[], inputs text[])
returns table (who integer, answer text[], failure text) language plpgsql set role = none as $$
declare
  stops_at timestamptz := pg_catalog.clock_timestamp() + pg_catalog.current_setting('statement_timeout')::interval / 4;
  pair record;
  settings text;
begin
  for pair in select * from rows from (pg_catalog.unnest(claims), pg_catalog.unnest(inputs)) with ordinality as pairs (identity, input, n) loop
    who := pair.n;
    answer := null;
    failure := null;
    begin
      -- The role too, each time: a policy's code can change it. An assignment costs less than `perform`.
      settings := pg_catalog.set_config('role', role_name, true) || pg_catalog.set_config('request.jwt.claims', pair.identity, true);
      execute pg_catalog.format('execute %I(%L)', statement, pair.input) into answer;
    exception when query_canceled or assert_failure or others then
      failure := sqlstate;
    end;
    return next;
    exit when pg_catalog.clock_timestamp() > stops_at;
  end loop;
end $$;
