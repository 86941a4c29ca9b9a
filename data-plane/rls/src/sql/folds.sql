-- After reached.sql: whether that has a function that is declared immutable and is not compiled. Such a
-- function may read the claims all the same, and any plan that calls it keeps its first result.
select exists (
  select from reached, lateral (
    select f.provolatile, f.prosrc, (select lanname from pg_language where oid = f.prolang)
    from pg_proc f where reached.class = 'pg_proc'::regclass and f.oid = reached.id
    offset 0
  ) f
  where lanname not in ('c', 'internal') and (
    provolatile = 'i'
    -- There is no telling what these call.
    or lanname not in ('sql', 'plpgsql') or prosrc ~* '\mexecute\M|[^\x01-\x2f\x3a-\x40]""[^\x01-\x2f\x3a-\x40\x5d\x7d]|\mu&"'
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
