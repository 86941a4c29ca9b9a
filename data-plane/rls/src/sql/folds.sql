-- Whether a SELECT on table $1 can reach a function that is declared immutable and is not compiled.
-- Such a function may read the claims all the same, and any plan that calls it keeps its first result.
-- Postgres records no dependencies for most function bodies, so every word of one counts as a name, and
-- so does whatever stands between two quotes.
with recursive reached (class, id) as (
  select 'pg_class'::regclass::oid, $1::int8::oid
  union
  select used.class, used.id from reached, lateral (
    select d.refclassid, d.refobjid
    from pg_policy p join pg_depend d on d.classid = 'pg_policy'::regclass and d.objid = p.oid
    where reached.class = 'pg_class'::regclass and p.polrelid = reached.id and p.polcmd in ('r', '*')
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
        regexp_split_to_array(f.prosrc || ' ' || lower(f.prosrc), '[^\w$]+') || string_to_array(f.prosrc, '"')
      ) word
      where reached.class = 'pg_proc'::regclass and f.oid = reached.id and f.probin is null
    ) words, lateral (
      select 'pg_proc'::regclass::oid, oid from pg_proc where proname = word
      union all
      select 'pg_class'::regclass::oid, oid from pg_class where relname = word
      offset 0
    ) named
  ) as used (class, id)
  where used.id >= 16384
    and used.class in ('pg_class'::regclass, 'pg_proc'::regclass, 'pg_operator'::regclass)
)
select exists (
  select from reached, lateral (
    select f.provolatile, f.prosrc, (select lanname from pg_language where oid = f.prolang)
    from pg_proc f where reached.class = 'pg_proc'::regclass and f.oid = reached.id
    offset 0
  ) f
  where lanname not in ('c', 'internal') and (
    provolatile = 'i'
    -- There is no telling what these call.
    or lanname not in ('sql', 'plpgsql') or prosrc ~* '\mexecute\M|\w""\w|\mu&"'
    -- A body uses these without naming their functions.
    or exists (
      select from (
        select oprcode::oid from pg_operator where oid >= 16384
        union all select castfunc from pg_cast where oid >= 16384
        union all select refobjid from pg_constraint c join pg_depend on (classid, objid) = ('pg_constraint'::regclass, c.oid)
          where contypid >= 16384 and refclassid = 'pg_proc'::regclass
      ) as unnamed (id)
      join pg_proc p on p.oid = id join pg_language l on l.oid = p.prolang
      where l.lanname not in ('c', 'internal')
        and not exists (select from pg_depend where (classid, objid, deptype) = ('pg_proc'::regclass, p.oid, 'e'))
    )
  )
)
