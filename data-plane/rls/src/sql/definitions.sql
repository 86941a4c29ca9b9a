-- After reached.sql: the relations and functions that it has found. It runs under an empty search_path.
, relations as materialized (
  select c.oid, c.relname, c.relkind, c.relnamespace, bool_or(not is_start) as is_read
  from reached, lateral (select * from pg_class where oid = reached.id offset 0) c
  where reached.class = 'pg_class'::regclass
  group by 1, 2, 3, 4
),
parts (root, oid) as (
  select oid, oid from relations
  union
  select root, inhrelid from parts join pg_inherits on inhparent = parts.oid
),
functions as materialized (
  select f.*, l.lanname, coalesce(pg_get_function_sqlbody(f.oid), f.prosrc) as body
  from reached, lateral (select * from pg_proc where oid = reached.id offset 0) f join pg_language l on l.oid = f.prolang
  where reached.class = 'pg_proc'::regclass
),
texts (text) as materialized (
  select regexp_replace(body, '\mraise\s+exception\M', '', 'gi') from functions where lanname in ('sql', 'plpgsql')
  union all
  select pg_get_expr(proargdefaults, 0) from functions
  union all
  select pg_get_viewdef(oid) from relations where relkind = 'v'
  union all
  select pg_get_expr(polqual, polrelid) from relations r join pg_policy p on p.polrelid = r.oid
  where polcmd in ('r', '*') and polqual is not null
    and (is_read or exists (select from unnest(polroles) named where named = 0 or pg_has_role($3::name, named, 'usage')))
),
-- Whatever could answer differently with no write to a table.
unsteady (name) as (
  select (regexp_match(
    text,
    '\m(?:pg_(?!catalog\M)\w+|information_schema|current_date|(?:current_|local)time(?:stamp)?|tablesample)\M'
      '|''\s*(?:now|today|tomorrow|yesterday)\M[^'']*''|\mcurrent_setting\M(?!"?\s*\(\s*''request\.)'
      -- The locks, which show what was read, do not outlast an error.
      '|\mexception\M',
    'i'
  ))[1] from texts
  union all
  select proname || '()' from texts, regexp_matches(text, '(\w+)"?\s*\(', 'g') called, lateral (
    select proname from pg_proc
    where proname = lower(called[1])::name and pronamespace = 'pg_catalog'::regnamespace and provolatile <> 'i'
    offset 0
  ) f
  where proname !~ '^(current_setting|concat(_ws)?|format|length|generate_series|array_to_string|to_jsonb?|jsonb?_(agg|build_.*))$'
  union all
  select proname || '()' from functions where lanname not in ('sql', 'plpgsql') and provolatile <> 'i'
)
select json_build_object(
  'relations', array(
    select json_build_object(
      'id', r.oid::int8,
      'schema', n.nspname,
      'is_schema_a_role', exists (select from pg_roles where rolname = n.nspname),
      'name', r.relname,
      'kind', r.relkind,
      'is_read', r.is_read,
      'is_open_to_connection', (
        has_schema_privilege(n.oid, 'usage') and has_table_privilege(r.oid, 'select') and not row_security_active(r.oid)
      ) is true,
      'policy', case when realtime.belfry_row_security($3, r.oid) then (
        select string_agg('(' || pg_get_expr(polqual, polrelid) || ')', ' or ') from pg_policy
        where polrelid = r.oid and polcmd in ('r', '*') and polpermissive
          and exists (select from unnest(polroles) named where named = 0 or pg_has_role($3::name, named, 'usage'))
      ) end,
      'parts', array(select oid::int8 from parts where root = r.oid),
      'is_logged', not exists (
        select from parts join pg_class c using (oid) where root = r.oid and (c.relpersistence <> 'p' or c.relkind = 'f')
      ),
      'columns', array(
        select json_build_object(
          'name', a.attname,
          'type', json_build_array(b.oid::int8, b.typtype = 'e'),
          'is_plain', a.attnum > 0 and coalesce((select collisdeterministic from pg_collation where oid = a.attcollation), true),
          'is_indexed', exists (select from pg_index where indrelid = r.oid and indkey[0] = a.attnum and indisvalid)
        )
        from pg_attribute a join pg_type t on t.oid = a.atttypid
        join pg_type b on b.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
        where a.attrelid = r.oid and not a.attisdropped
      )
    )
    from relations r join pg_namespace n on n.oid = r.relnamespace
  ),
  'functions', array(
    select json_build_object(
      'schema', n.nspname,
      'is_schema_a_role', exists (select from pg_roles where rolname = n.nspname),
      'name', f.proname,
      'is_built_in_name', exists (select from pg_proc where proname = f.proname and pronamespace = 'pg_catalog'::regnamespace),
      'is_plpgsql', f.lanname = 'plpgsql',
      'is_definer', f.prosecdef,
      'is_strict', f.proisstrict,
      'is_variadic', f.provariadic <> 0,
      'body', case when f.prokind = 'f' and f.lanname in ('sql', 'plpgsql') and not exists (
        select from unnest(f.proconfig) setting where setting !~ '^(search_path|row_security)='
      ) then f.body end,
      'search_path', (select substr(setting, length('search_path=') + 1) from unnest(f.proconfig) setting where setting like 'search\_path=%'),
      'defaults', f.pronargdefaults,
      'defaults_sql', pg_get_expr(f.proargdefaults, 0),
      'parameters', array(
        select json_build_object('name', coalesce(p.name, ''), 'type', json_build_array(t.oid::int8, t.typtype = 'e'), 'has_collation', t.typcollation <> 0 or t.typtype = 'p')
        from unnest(coalesce(f.proallargtypes, f.proargtypes::oid[]), f.proargnames, f.proargmodes) with ordinality p (type, name, mode, n)
        join pg_type t on t.oid = p.type
        where coalesce(p.mode, 'i') in ('i', 'b', 'v')
        order by p.n
      ),
      'result', (
        select json_build_array(item.oid::int8, item.typtype = 'e')
        from pg_type t join pg_type item on item.oid = case when t.typcategory = 'A' and t.typtype = 'b' then t.typelem else t.oid end
        where t.oid = f.prorettype
      )
    )
    from functions f join pg_namespace n on n.oid = f.pronamespace
  ),
  'sets_claims', exists (select from texts where text ~* '\mset(_config)?\M[^;]{0,20}request"?\."?jwt')
    or exists (select from functions, unnest(proconfig) setting where setting ilike 'request.jwt%'),
  'unsteady', (select min(name) from unsteady)
)::text
