-- The tables, functions and operators that the policies of table $1 for the commands $2 can reach.
-- Postgres records no dependencies for most function bodies, so every word of one counts as a name, and
-- so does whatever stands between two quotes. Only ASCII parts words, as in SQL.
-- The table itself is there twice if they reach it again.
with recursive reached (class, id, is_start) as (
  select 'pg_class'::regclass::oid, $1::int8::oid, true
  union
  select used.class, used.id, false from reached, lateral (
    select d.refclassid, d.refobjid
    from pg_policy p join pg_depend d on d.classid = 'pg_policy'::regclass and d.objid = p.oid
    where reached.class = 'pg_class'::regclass and p.polrelid = reached.id and d.refobjid <> reached.id
      and (p.polcmd in ('r', '*') or is_start and p.polcmd::text = any($2))
    union all
    select d.refclassid, d.refobjid
    from pg_rewrite r join pg_depend d on d.classid = 'pg_rewrite'::regclass and d.objid = r.oid
    where reached.class = 'pg_class'::regclass and r.ev_class = reached.id
    union all
    select d.refclassid, d.refobjid from pg_depend d
    where reached.class <> 'pg_class'::regclass and d.classid = reached.class and d.objid = reached.id
    union all
    select named.* from (
      select distinct word::name
      from pg_proc f, unnest(
        regexp_split_to_array(f.prosrc || ' ' || lower(f.prosrc), '[\x01-\x23\x25-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]+') || string_to_array(f.prosrc, '"')
      ) word
      where reached.class = 'pg_proc'::regclass and f.oid = reached.id and f.probin is null
    ) words, lateral (
      select 'pg_proc'::regclass::oid, oid from pg_proc where proname = word
      union all
      select 'pg_class'::regclass::oid, oid from pg_class where relname = word
      offset 0
    ) named
  ) as used (class, id)
  where used.id >= 16384 and used.class in ('pg_class'::regclass, 'pg_proc'::regclass, 'pg_operator'::regclass)
    -- What is made in single-user mode, as the functions of `belfry dev` are, has an id among initdb's.
    or used.id between 12000 and 16383 and used.class = 'pg_proc'::regclass and (
      select pronamespace::regnamespace::text not in ('pg_catalog', 'information_schema') from pg_proc where oid = used.id
    )
)
