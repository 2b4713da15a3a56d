! A slab ocean under a sudden forcing: capacity dT/dt = forcing - feedback T.
! It reads slab_ocean.nml and writes slab_ocean.csv. Like many real models it is fragile: its
! explicit steps blow up for a thin slab, and its spin-up never ends for a weak feedback.
program slab_ocean
  implicit none
  real(8) :: feedback, capacity, forcing, tas, weakest
  integer :: years, year, unit
  namelist /physics/ feedback, capacity, forcing
  namelist /run/ years, weakest

  open (newunit=unit, file='slab_ocean.nml', status='old')
  read (unit, nml=physics)
  read (unit, nml=run)
  close (unit)

  do while (feedback < weakest)
    call sleep(1)
  end do

  open (newunit=unit, file='slab_ocean.csv')
  write (unit, '(a)') 'year,tas'
  tas = 0
  do year = 1, years
    if (feedback / capacity > 0.4d0) error stop 'the slab is too thin for a step of a year'
    tas = tas + (forcing - feedback * tas) / capacity
    write (unit, '(i0, ",", es22.14)') year, tas
  end do
  close (unit)
end program slab_ocean
